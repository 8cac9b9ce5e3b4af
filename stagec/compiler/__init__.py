"""The steps of a compile. `driver.py` lists them in order."""

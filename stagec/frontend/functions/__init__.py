"""The functions of `F`, by subject. `stagec.functional` lists those that are public."""

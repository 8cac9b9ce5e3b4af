"""How the Python arguments and results of a call map to the flat arrays of a program."""

"""What ops mean for values in registers: casts, elementwise functions, folds and order."""

"""The cache of compiled programs, which stands before the steps of the compiler."""

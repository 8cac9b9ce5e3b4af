"""Small services that several steps share."""

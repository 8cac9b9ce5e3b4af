"""The past and present keys and values of a decoder: finding them, and keeping them in place."""

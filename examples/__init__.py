"""Models written with stagec, and scripts that run them."""

"""What the compiler and the runtime know about ops from outside. Authors use `stagec.extension`."""

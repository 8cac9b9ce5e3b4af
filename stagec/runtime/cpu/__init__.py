"""Links object code into this process, and runs it on the thread pool."""

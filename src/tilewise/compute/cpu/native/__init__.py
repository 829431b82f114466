"""From Python functions that describe loops to machine code, and the threads that run it."""

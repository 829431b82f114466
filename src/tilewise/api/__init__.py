"""Private: the functions that are built on arrays, from constructors to files."""

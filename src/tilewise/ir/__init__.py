"""Private: the typed graph in which every statement is held, and programs of statements."""

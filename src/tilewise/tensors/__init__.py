"""Private: copies, views and constructions of plain tensors, made of statements."""

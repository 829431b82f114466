"""NumPy's functions, methods and protocols, each made of views and index statements."""

"""Private: what implements the array, its constructors and its expressions."""

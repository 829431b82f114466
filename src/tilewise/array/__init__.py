"""The public array, its constructors and its expressions."""

"""The methods and constructors of arrays that are sparse element by element."""

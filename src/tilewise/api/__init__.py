"""Private: the functions that are built on arrays, from constructors to files."""

from tilewise.api.methods import Array as Array
from tilewise.api.methods import Expression as Expression

"""What ``tilewise`` exports for NumPy's sake: every public name here."""

# ruff: noqa: F403
from tilewise.array.numpy_like.axes import *
from tilewise.array.numpy_like.elementwise import *
from tilewise.array.numpy_like.making import *
from tilewise.array.numpy_like.matrices import *
from tilewise.array.numpy_like.positions import *
from tilewise.array.numpy_like.products import *
from tilewise.array.numpy_like.reductions import *
from tilewise.array.numpy_like.scans import *
from tilewise.array.numpy_like.ufuncs import *

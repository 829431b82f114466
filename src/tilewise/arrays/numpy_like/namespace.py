"""What ``tilewise`` exports for NumPy's sake: every public name here."""

# ruff: noqa: F403
from tilewise.arrays.numpy_like.axes import *
from tilewise.arrays.numpy_like.elementwise import *
from tilewise.arrays.numpy_like.making import *
from tilewise.arrays.numpy_like.matrices import *
from tilewise.arrays.numpy_like.positions import *
from tilewise.arrays.numpy_like.products import *
from tilewise.arrays.numpy_like.reductions import *
from tilewise.arrays.numpy_like.scans import *
from tilewise.arrays.numpy_like.ufuncs import *

"""What ``tilewise`` exports for NumPy's sake: every public name here."""

# ruff: noqa: F403
from tilewise.api.numpy_like.axes import *
from tilewise.api.numpy_like.elementwise import *
from tilewise.api.numpy_like.making import *
from tilewise.api.numpy_like.matrices import *
from tilewise.api.numpy_like.positions import *
from tilewise.api.numpy_like.products import *
from tilewise.api.numpy_like.reductions import *
from tilewise.api.numpy_like.scans import *
from tilewise.api.numpy_like.ufuncs import *

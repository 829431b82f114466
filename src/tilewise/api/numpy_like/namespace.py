"""What ``tilewise`` exports for NumPy's sake: every public name here."""

# ruff: noqa: F403
from tilewise.api.numpy_like.axes import *
from tilewise.api.numpy_like.elementwise import *
from tilewise.api.numpy_like.making import *
from tilewise.api.numpy_like.matrices import *
from tilewise.api.numpy_like.nans import *
from tilewise.api.numpy_like.parts import *
from tilewise.api.numpy_like.positions import *
from tilewise.api.numpy_like.products import *
from tilewise.api.numpy_like.queries import *
from tilewise.api.numpy_like.reductions import *
from tilewise.api.numpy_like.repeating import *
from tilewise.api.numpy_like.scans import *
from tilewise.api.numpy_like.sets import *
from tilewise.api.numpy_like.sorting import *
from tilewise.api.numpy_like.ufuncs import *

"""The namespace of the array API standard, version 2024.12, over ``tw.Array``.

Its functions are tilewise's own, so it has NumPy's further names too, as NumPy's namespace does.
"""

import types as _types
import typing as _typing
from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi

import numpy as _np

import tilewise as _tw
from tilewise.api.numpy_like import namespace as _namespace
from tilewise.array_api import fft as fft
from tilewise.array_api import linalg as linalg
from tilewise.array_api._defaults import argsort as argsort
from tilewise.array_api._defaults import asarray as asarray
from tilewise.array_api._defaults import clip as clip
from tilewise.array_api._defaults import sort as sort
from tilewise.array_api._info import Info as _Info

__array_api_version__ = "2024.12"
__array_namespace_info__ = _Info

# Where xarray looks for it.
lib = _types.SimpleNamespace(
    stride_tricks=_types.SimpleNamespace(sliding_window_view=_tw.sliding_window_view)
)

newaxis = None
bool = _np.dtype("bool")
int8, int16, int32, int64 = map(_np.dtype, ("int8", "int16", "int32", "int64"))
uint8, uint16, uint32, uint64 = map(_np.dtype, ("uint8", "uint16", "uint32", "uint64"))
float32, float64 = _np.dtype("float32"), _np.dtype("float64")
complex64, complex128 = _np.dtype("complex64"), _np.dtype("complex128")

if _typing.TYPE_CHECKING:
    from tilewise import einsum as einsum
    from tilewise import eye as eye
    from tilewise import full as full
    from tilewise import ones as ones
    from tilewise import zeros as zeros
    from tilewise.api.numpy_like.namespace import *  # type: ignore[assignment]  # noqa: F403
else:
    for _name in (*dir(_namespace), "einsum", "eye", "full", "ones", "zeros"):
        if not _name.startswith("_"):
            globals().setdefault(_name, getattr(_tw, _name))

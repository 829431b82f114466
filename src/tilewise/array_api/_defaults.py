"""The functions whose defaults or keywords in the standard are not tilewise's."""

from typing import Any

from numpy.typing import DTypeLike

import tilewise as tw
from tilewise.arrays.array import Array
from tilewise.arrays.calls import guarded


@guarded
def asarray(
    obj: Any,
    /,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """As ``tw.asarray``, but it shares memory where it can."""
    return tw.asarray(obj, dtype, device=device, copy=copy)


@guarded
def sort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """As ``tw.sort``, but stable by default."""
    return tw.sort(x, axis, stable=stable, descending=descending)


@guarded
def argsort(
    x: Any, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Array:
    """As ``tw.argsort``, but stable by default."""
    return tw.argsort(x, axis, stable=stable, descending=descending)


@guarded
def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
    """As ``tw.clip``, under the standard's names for the bounds."""
    return tw.clip(x, min, max)

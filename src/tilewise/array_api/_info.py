"""What the standard's inspection functions tell."""

from contextlib import suppress
from itertools import count
from typing import Any

import numpy as np

from tilewise.api.numpy_like.queries import isdtype
from tilewise.compute.selection import get_backend
from tilewise.dtypes import BOOL, COMPLEX128, FLOAT64, INTEGERS, TUNED, DType
from tilewise.errors import BackendUnavailableError
from tilewise.structure.axis import MAX_RANK
from tilewise.tensors.scatter import backend_for


class Info:
    """The capabilities, devices and element types of the namespace."""

    def capabilities(self) -> dict[str, Any]:
        """The optional parts of the standard that are there."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        """That of the ``device`` option."""
        return backend_for(None).device

    def devices(self) -> list[str]:
        """The CPU, each usable CUDA card, and the default device."""
        found = ["cpu"]
        with suppress(BackendUnavailableError):
            for ordinal in count():
                found.append(get_backend(f"cuda:{ordinal}").device)
        return list(dict.fromkeys([*found, self.default_device()]))

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """They are the same on every device."""
        backend_for(device)
        whole = np.dtype(np.int64)
        return {
            "real floating": FLOAT64,
            "complex floating": COMPLEX128,
            "integral": whole,
            "indexing": whole,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        """The standard's types by name, or those of a ``kind`` as ``isdtype`` takes it."""
        backend_for(device)
        return {x.name: x for x in (BOOL, *INTEGERS, *TUNED) if kind is None or isdtype(x, kind)}

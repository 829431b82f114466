"""autoray, and quimb and cotengra through it, expect NumPy's conventions under NumPy's names."""

from functools import partial
from typing import Any

import autoray
import numpy as np

import tilewise as tw

_register = partial(autoray.register_function, "tilewise")

# tw.linalg follows SciPy, whose Cholesky factor is the other one and whose Q is square.
for _name in [
    "cholesky",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "lstsq",
    "matrix_rank",
    "pinv",
    "qr",
    "slogdet",
    "solve",
]:
    _register(f"linalg.{_name}", module="tilewise.array_api.linalg")
_register(
    "linalg.svd",
    module="tilewise.array_api.linalg",
    wrapper=lambda svd: partial(svd, full_matrices=False),
)
for _name in ("expm", "polar", "solve_triangular", "sqrtm"):
    _register(f"scipy.linalg.{_name}", module="tilewise.linalg")
for _name in ("fft", "fftn", "ifft", "ifftn"):
    _register(f"fft.{_name}", module="tilewise.array_api.fft")
for _name in ("empty", "eye", "full", "identity", "ones", "zeros"):
    _register(_name, inject_dtype=True, inject_device=True)
for _name in ("array", "asarray"):
    _register(_name, inject_dtype=False, inject_device=True)
_register("complex", lambda real, imaginary: real + 1j * imaginary)
_register("to_device", lambda x, device: tw.asarray(x, device=device, copy=None))
_register("to_numpy", lambda x: x.to_numpy() if isinstance(x, tw.Array) else np.asarray(x))


class _Generator:
    """NumPy's, with its numbers as our arrays, so that a seed means what it does there."""

    def __init__(self, seed: Any = None) -> None:
        self._source: Any = (
            seed._source if isinstance(seed, _Generator) else np.random.default_rng(seed)
        )

    def __getattr__(self, name: str) -> Any:
        def draw(*arguments: Any, **options: Any) -> tw.Array:
            given = {k: x.to_numpy() if isinstance(x, tw.Array) else x for k, x in options.items()}
            return tw.asarray(method(*arguments, **given))

        method = getattr(vars(self).get("_source"), name)
        return draw


_register("random.default_rng", _Generator)

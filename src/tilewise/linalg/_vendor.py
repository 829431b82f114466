"""Which library factorises on a back end, and the conditions under which it is called."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

from tilewise.compute.backend import Backend
from tilewise.compute.selection import get_backend
from tilewise.errors import BackendUnavailableError, DeviceError
from tilewise.linalg._dense import Library, LinAlgError
from tilewise.runtime.options import current

_turn = threading.Lock()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()  # a thread of the parent's may have held it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def working_backend(backend: Backend) -> Backend:
    """The host stands in for a back end whose memory neither NumPy nor CuPy can address."""
    on_card = hasattr(backend, "library_calls") and current().execution_space != "host"
    return backend if backend.on_host or on_card else get_backend("cpu")


@cache
def library_for(on_host: bool) -> Library:
    if on_host:
        import scipy.linalg

        return Library(np, scipy.linalg)
    try:
        import cupy
        import cupyx.scipy.linalg
        from cupy_backends.cuda.libs import cublas, cusolver  # noqa: F401  (loads them)
    except ImportError as error:
        raise BackendUnavailableError(f"linalg on a card needs cuSOLVER: {error}") from error
    return Library(cupy, cupyx.scipy.linalg)


@contextmanager
def calling(backend: Backend, function: str) -> Iterator[None]:
    """A block of library calls, whose failures become tilewise's errors."""
    # Overflow is found in the results, so NumPy need not warn of it.
    place = np.errstate(all="ignore") if backend.on_host else _on_card(backend, function)
    try:
        with place:
            yield
    except LinAlgError:
        raise
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{function} failed: {error}") from error


@contextmanager
def lapack_threads(backend: Backend, threads: int) -> Iterator[None]:
    """The count is one for the process, so threads that factorise on the host take turns."""
    with ExitStack() as stack:
        if backend.on_host:
            stack.enter_context(_turn)
            blas = _scipys_blas()
            if any(each.num_threads != threads for each in blas.lib_controllers):
                stack.enter_context(blas.limit(limits=threads))
        yield


@contextmanager
def _on_card(backend: Any, function: str) -> Iterator[None]:
    import cupyx
    from cupy_backends.cuda.libs import cublas, cusolver

    try:
        # Unless asked, CuPy does not read cuSOLVER's status, and returns rubbish.
        with backend.library_calls(), cupyx.errstate(linalg="raise"):
            yield
    except (cublas.CUBLASError, cusolver.CUSOLVERError) as error:
        raise DeviceError(f"{function} failed on {backend.device}: {error}") from error


@cache
def _scipys_blas() -> Any:
    from threadpoolctl import ThreadpoolController

    library_for(on_host=True)  # SciPy's must be loaded to be found
    found = ThreadpoolController().select(user_api="blas")
    # The threads of NumPy's own copy are for the contraction kernels to set.
    paths = [each.filepath for each in found.lib_controllers if "numpy" not in each.filepath]
    return found.select(filepath=paths)

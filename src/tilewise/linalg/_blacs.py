"""Finds a ScaLAPACK that suits the running MPI, and calls it on block-cyclic matrices."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from mpi4py import MPI
from threadpoolctl import ThreadpoolController

from tilewise.comm.communicator import Communicator
from tilewise.compute.host import address_of
from tilewise.dtypes import DType
from tilewise.errors import BackendUnavailableError, TooLargeError
from tilewise.linalg._dense import Dense
from tilewise.linalg._host import LETTERS, check_status, name_for
from tilewise.linalg._shared import Deal, Shared

_SETTING = "TILEWISE_SCALAPACK"
_BLOCK = 64
_WORLD_OF_MPICH = 0x44000000  # the handle, in every MPI with that binary interface
_REPEATABLE_TOPOLOGIES = 15  # a setting of the BLACS, under which sums have one order
INFO = object()  # stands for a routine's status among its arguments


class Workspace(NamedTuple):
    """Stands for an array and its length, which the routine is asked for first."""

    dtype: DType


class Build(NamedTuple):
    routines: ctypes.CDLL
    blas: Any  # threadpoolctl's controller of every BLAS, the one of this build among them


def agreed_build(comm: Communicator) -> Build | str:
    """The library, or why some rank cannot use it."""
    with comm.together("loading ScaLAPACK"):
        own = _build(os.environ.get(_SETTING))
    if isinstance(own, str):
        reason, kernels = own, set()
    else:
        reason = ""
        kernels = {(each.get("version"), each.get("architecture")) for each in own.blas.info()}
    reports = comm.gather((reason, kernels))
    if reason := next((reason for reason, _ in reports if reason), ""):
        return reason
    # It repeats some steps on every rank, and goes wrong unless they round alike.
    if any(theirs != kernels for _, theirs in reports):
        return "the ranks have unlike processors or BLAS libraries"
    return own


@cache
def _build(chosen: str | None) -> Build | str:
    """A library that the user has chosen must serve."""
    flavour = "openmpi" if MPI.get_vendor()[0] == "Open MPI" else "mpich"
    plain = ["libscalapack.so", "libscalapack.so.2.2", "libscalapack.so.2", "libscalapack.dylib"]
    debians = [f"libscalapack-{flavour}.so{version}" for version in ("", ".2.2", ".2.1")]
    beside = [os.path.join(sys.prefix, "lib", name) for name in plain]
    reason = "none is installed"
    # From here on, a library that was linked to another copy of this MPI calls the running one.
    running = ctypes.CDLL(MPI.__file__, ctypes.RTLD_GLOBAL)
    for name in [chosen] if chosen else beside + debians + plain:
        try:
            routines = ctypes.CDLL(name)
        except OSError as error:
            reason = f"it cannot be loaded ({error})" if chosen else reason
            continue
        if not hasattr(routines, "pdstedc_"):
            reason = f"{name} is no ScaLAPACK"
        elif not _has_the_same_mpi(routines, running):
            reason = f"{name} was built for another MPI than this job's {MPI.get_vendor()[0]}"
        else:
            return Build(routines, ThreadpoolController().select(user_api="blas"))
    if chosen:
        raise BackendUnavailableError(f"{_SETTING} names a library, but {reason}")
    return (
        f"{reason}; install Debian's libscalapack-{flavour}-dev and libopenblas0, or conda-forge's "
        f"scalapack and {flavour}, and if it is not found set {_SETTING} to the library's path"
    )


def _has_the_same_mpi(routines: ctypes.CDLL, running: ctypes.CDLL) -> bool:
    """A library's handle leads to the symbols of what it was linked to. None of them is called."""
    theirs, ours, bound = (
        ctypes.cast(getattr(each, "MPI_Init", 0), ctypes.c_void_p).value
        for each in (routines, running, ctypes.CDLL(None))
    )
    is_mpich = hasattr(routines, "MPIR_Dup_fn") and MPI.COMM_WORLD.handle == _WORLD_OF_MPICH
    return bound == ours and (theirs == ours or is_mpich)


class Cycle:
    """A grid of all ranks and a size of blocks, which suit a matrix of some shape."""

    def __init__(self, library: Any, build: Build, shape: tuple[int, int]) -> None:
        self._library, self._routines, self._comm = library, build.routines, library.comm
        ranks, (height, width) = self._comm.size, shape
        grids = [(p, ranks // p) for p in range(1, ranks + 1) if ranks % p == 0]
        self._grid = min(grids, key=lambda grid: height / grid[0] + width / grid[1])
        self.block = max(1, min(_BLOCK, height // self._grid[0], width // self._grid[1]))

    def of(self, a: Dense) -> Shared:
        """A block-cyclic copy of a shared matrix, or of one that every rank has whole."""
        if isinstance(a, Shared):
            return a.dealt(self._deal(a.shape))
        copy = self.zeros(a.shape, a.dtype)
        copy.local[...] = a[np.ix_(*copy.places)]
        return copy

    def zeros(self, shape: tuple[int, int], dtype: DType) -> Shared:
        deal = self._deal(shape)
        return Shared(
            self._library, shape, deal, np.zeros(deal.shape_on(self._comm.rank), dtype, "F")
        )

    def suits_tailored_reduction(self, a: Shared) -> bool:
        """``pdsyntrd`` moves a matrix to a square of ranks, and counts their bytes in 32 bits."""
        square = math.isqrt(self._comm.size) ** 2
        return 4 * square >= 3 * self._comm.size and a.size * a.dtype.itemsize < 2**30 * square

    def call(self, name: str, *arguments: Any) -> None:
        """With ScaLAPACK's arguments, where a matrix stands for itself, its corner and its
        descriptor. The first matrix says which type of the routine is meant."""
        matrices = [each for each in arguments if isinstance(each, Shared)]
        if not all(a.size for a in matrices):
            return
        dtype = matrices[0].dtype
        name = f"p{LETTERS[dtype.char]}{name_for(name, dtype)}"
        with self._context() as context:
            spaces = {
                n: np.zeros(4, a.dtype) for n, a in enumerate(arguments) if isinstance(a, Workspace)
            }
            if spaces:
                self._invoke(name, arguments, context, spaces, True)
                # Some routines ask for less than they use, and single precision rounds the count.
                spare = 4 * self.block * max(sum(a.local.shape) + 2 * self.block for a in matrices)
                with self._comm.together(name):
                    counts = {
                        n: _counted(name, int(x[0].real * (1 + 2**-20)) + spare)
                        for n, x in spaces.items()
                    }
                    spaces = {n: np.zeros(counts[n], x.dtype) for n, x in spaces.items()}
            self._invoke(name, arguments, context, spaces, False)

    def _invoke(
        self, name: str, arguments: Any, context: int, spaces: dict[int, Any], asks: bool
    ) -> None:
        def integers(*values: int) -> Any:
            return np.array([_counted(name, value) for value in values], np.int32)

        status, arrays = np.zeros(1, np.int32), []
        with self._comm.together(name):
            for n, each in enumerate(arguments):
                if isinstance(each, Shared):
                    blocks, rows = (self.block, self.block, 0, 0), max(len(each.local), 1)
                    descriptor = integers(1, context, *each.shape, *blocks, rows)
                    arrays += [each.local, integers(1), integers(1), descriptor]
                elif isinstance(each, Workspace):
                    arrays += [spaces[n], integers(-1 if asks else len(spaces[n]))]
                elif isinstance(each, str):
                    arrays.append(np.array([each, ""], "S"))
                elif isinstance(each, int):
                    arrays.append(integers(each))
                else:
                    arrays.append(status if each is INFO else each)
        # Fortran takes the length of each string after all other arguments.
        lengths = [ctypes.c_size_t(1) for each in arguments if isinstance(each, str)]
        addresses = map(ctypes.c_void_p, map(address_of, arrays))
        getattr(self._routines, f"{name}_")(*addresses, *lengths)
        check_status(name, max(self._comm.gather(status.item(), name), key=abs))

    @contextmanager
    def _context(self) -> Iterator[int]:
        blacs = self._routines
        self._comm.agree("a grid of ScaLAPACK's")
        system = blacs.Csys2blacs_handle(ctypes.c_void_p(self._comm.mpi.handle))
        blacs.Cblacs_gridinit(ctypes.byref(context := ctypes.c_int(system)), b"R", *self._grid)
        try:
            blacs.Cblacs_set(context, _REPEATABLE_TOPOLOGIES, ctypes.byref(ctypes.c_int(1)))
            yield context.value
        finally:
            blacs.Cblacs_gridexit(context)
            blacs.Cfree_blacs_system_handle(system)

    def _deal(self, shape: tuple[int, int]) -> Deal:
        rows, columns = (
            [np.flatnonzero(np.arange(extent) // self.block % parts == n) for n in range(parts)]
            for extent, parts in zip(shape, self._grid, strict=True)
        )
        return Deal.of(rows, columns, self._comm.size)


def _counted(name: str, value: int) -> int:
    if not -1 <= value < 2**31:
        raise TooLargeError(f"ScaLAPACK's {name} counts in 32 bits, which this sector is past")
    return value

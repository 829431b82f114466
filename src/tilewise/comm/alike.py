"""Checks in full that values which every rank holds are the same on all of them.

Equal checksums settle it. Otherwise each element is compared with the first rank's, since unlike
processors or numbers of threads round differently, and that much is allowed.
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewise.dtypes import kind_of, real_type
from tilewise.errors import InvalidError

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

Pieces: TypeAlias = Sequence[NDArray[Any]]

_RUN = 2**16  # elements that are handled at a time
# The differences that pass for rounding, as shares of the largest element.
_DOUBLE_ROUNDING, _SINGLE_ROUNDING = 1e-8, 1e-4


def checksum(pieces: Iterable[NDArray[Any]]) -> int:
    """Of the bytes in the order of memory, so equal values may still have different ones."""
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(f"{piece.dtype.str}{piece.shape}{piece.strides}".encode(), crc)
        for run in [piece] if piece.flags.c_contiguous else _runs(piece):
            crc = zlib.crc32(run.ravel().view(np.uint8).data, crc)
    return crc


def agreed(comm: "Communicator", pieces: Pieces, what: str, advice: str) -> Pieces:
    """The first rank's pieces. All ranks raise if any has other values than rounding explains."""
    with comm.together(f"comparing {what}") as ballot:
        ballot.version = checksum(pieces)
    return pieces if ballot.alike else first_ranks(comm, pieces, what, advice)


def first_ranks(comm: "Communicator", pieces: Pieces, what: str, advice: str) -> Pieces:
    """As ``agreed``, for pieces whose checksums are known to differ."""
    subject = f"comparing {what}"
    forms = zlib.crc32(repr([(piece.dtype.str, piece.shape) for piece in pieces]).encode())
    _refuse_outsider(comm, forms == comm.gather(forms, subject)[0], what, advice)
    with comm.together(subject):
        firsts = [
            np.empty(piece.shape, piece.dtype) if comm.rank else np.asarray(piece, order="C")
            for piece in pieces
        ]
    comm.broadcast(firsts)
    scale = largest(firsts)
    close = all(is_close(*pair, scale) for pair in zip(pieces, firsts, strict=True))
    _refuse_outsider(comm, close, what, advice)
    return firsts


def largest(pieces: Iterable[NDArray[Any]]) -> float:
    """The greatest finite magnitude among the floating-point elements."""
    sizes = (
        abs(run.astype(complex if run.dtype.kind == "c" else float))
        for piece in pieces
        if kind_of(piece.dtype) in "fc"
        for run in _runs(piece)
    )
    return float(max((size.max(initial=0, where=np.isfinite(size)) for size in sizes), default=0))


def is_close(own: NDArray[Any], other: NDArray[Any], scale: float) -> bool:
    """Whether two pieces differ by no more than rounding among numbers up to ``scale``."""
    if (own.shape, own.dtype) != (other.shape, other.dtype):
        return False
    if kind_of(own.dtype) not in "fc":
        return np.array_equal(own, other)
    rounding = _DOUBLE_ROUNDING if real_type(own.dtype).itemsize >= 8 else _SINGLE_ROUNDING
    wide = complex if own.dtype.kind == "c" else float
    with np.errstate(all="ignore"):
        return all(
            np.allclose(a.astype(wide), b.astype(wide), 0, rounding * scale, equal_nan=True)
            for a, b in _runs(own, other)
        )


def _runs(*pieces: NDArray[Any]) -> Iterator[Any]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return iter(np.nditer(pieces, flags, buffersize=_RUN))


def _refuse_outsider(comm: "Communicator", like_first: bool, what: str, advice: str) -> None:
    outsider = comm.agree(f"comparing {what}", wish=0 if like_first else comm.size - comm.rank)[0]
    if outsider:
        rank = comm.size - outsider
        raise InvalidError(f"ranks 0 and {rank} give different values for {what}. {advice}")

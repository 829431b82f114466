"""What the writer and the reader of the file format agree on."""

from typing import Any

import numpy as np

from tilewise.dtypes import DType, is_bfloat16
from tilewise.errors import FileError, TooLargeError

VERSION = 2  # the latest; a file gets the earliest that can hold its arrays
# Each run of this many bytes of a dataset has a checksum.
SPAN = 2**22
CHECKSUM = np.dtype("<u4")
MAX_MANIFEST = 2**28  # bytes
ALONE = "for a file of each rank's own, make the call under tw.options(comm=None)"


def check_manifest_size(nbytes: int, source: object) -> None:
    if nbytes > MAX_MANIFEST:
        raise TooLargeError(
            f"the description of the arrays in {source} takes {nbytes:,} bytes, and the limit is "
            f"{MAX_MANIFEST:,}"
        )


def check_version(version: Any, source: object) -> None:
    if not isinstance(version, int | np.integer):
        raise FileError(f"{source} is damaged: it has no format version")
    if not 1 <= version <= VERSION:
        raise FileError(
            f"{source} has format version {version}, but this tilewise reads up to {VERSION}; "
            "a newer release may read it"
        )


def stored_type(dtype: DType) -> DType:
    """HDF5 has no bfloat16, so its bits are kept."""
    return np.dtype("<u2") if is_bfloat16(dtype) else dtype.newbyteorder("<")


def span_count(nbytes: int) -> int:
    return -(-nbytes // SPAN)

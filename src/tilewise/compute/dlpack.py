"""The fields of a DLPack capsule that NumPy and CuPy neither show nor set."""

import ctypes
from typing import Any

# Kinds of device.
CPU, CUDA, OTHER, CUDA_MANAGED = 1, 2, 12, 13
# Flags.
READ_ONLY, IS_COPIED = 1, 2
# CUDA streams with numbers of their own.
NO_ORDER, LEGACY_STREAM = -1, 1

_BFLOAT = 4
_VERSIONED = b"dltensor_versioned"
# Where the flags and the DLTensor lie in a versioned capsule, and two fields in the DLTensor.
_FLAGS_OFFSET, _TENSOR_OFFSET, _DEVICE_OFFSET, _KIND_OFFSET = 24, 32, 8, 20


def flags_of(capsule: Any) -> int | None:
    """None before version 1, which has no flags."""
    address, is_versioned = _opened(capsule)
    return ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value if is_versioned else None


def add_flags(capsule: Any, flags: int) -> None:
    address, is_versioned = _opened(capsule)
    if is_versioned:
        ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value |= flags


def set_device(capsule: Any, device: tuple[int, int]) -> None:
    (ctypes.c_int32 * 2).from_address(_tensor_in(capsule) + _DEVICE_OFFSET)[:] = [*device]


def relabel_as_bfloat16(capsule: Any) -> None:
    ctypes.c_uint8.from_address(_tensor_in(capsule) + _KIND_OFFSET).value = _BFLOAT


def _tensor_in(capsule: Any) -> int:
    address, is_versioned = _opened(capsule)
    return address + _TENSOR_OFFSET * is_versioned


def _opened(capsule: Any) -> tuple[int, bool]:
    api, pointer, text = ctypes.pythonapi, ctypes.c_void_p, ctypes.c_char_p
    name = ctypes.PYFUNCTYPE(text, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address_of = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, text)(("PyCapsule_GetPointer", api))
    return int(address_of(capsule, name)), name == _VERSIONED

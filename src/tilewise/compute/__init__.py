"""Back ends, which supply memory and kernels; tasks; and in ``cuda``, users' own kernels.

Attributes:
    Table: The type of a ``Map``, ``Reduction``, ``Contraction`` or ``GroupedContraction``.
    Program: The type of a formula, which is a tuple of ``Instruction`` that ends in its result.
"""

import importlib as _importlib
import typing as _typing

from tilewise.compute.backend import Backend, Buffer, Kernel, Launch, Settings
from tilewise.compute.cancel import CancelToken
from tilewise.compute.host import HostMemory
from tilewise.compute.host_kernel import HostKernel
from tilewise.compute.selection import get_backend, prepare, register
from tilewise.compute.sparse import Csr, SparseKernels, Vector
from tilewise.compute.task import Context, Handle, Implementation, Task
from tilewise.errors import (
    AllocationError,
    BackendFaultError,
    CopyError,
    LaunchError,
    MissingExtraError,
    UnsupportedError,
)
from tilewise.tables import (
    Contraction,
    Dim,
    GroupedContraction,
    Instruction,
    Map,
    Matrices,
    Placement,
    Program,
    Reduction,
    Table,
)

__all__ = [
    "AllocationError",
    "Backend",
    "BackendFaultError",
    "Buffer",
    "CancelToken",
    "Context",
    "Contraction",
    "CopyError",
    "Csr",
    "Dim",
    "GroupedContraction",
    "Handle",
    "HostKernel",
    "HostMemory",
    "Implementation",
    "Instruction",
    "Kernel",
    "Launch",
    "LaunchError",
    "Map",
    "Matrices",
    "MissingExtraError",
    "Placement",
    "Program",
    "Reduction",
    "Settings",
    "SparseKernels",
    "Table",
    "Task",
    "UnsupportedError",
    "Vector",
    "get_backend",
    "prepare",
    "register",
]

if not _typing.TYPE_CHECKING:

    def __getattr__(name):
        if name == "cuda":
            return _importlib.import_module("tilewise.compute.cuda")
        raise AttributeError(f"module 'tilewise.compute' has no attribute {name!r}")

"""The interface of back ends: memory, and kernels for the three primitives."""

from tilewise.compute.backend import Backend, Buffer, Kernel, Launch, Settings
from tilewise.compute.cancel import CancelToken
from tilewise.compute.host import HostMemory
from tilewise.compute.selection import get_backend, prepare, register
from tilewise.errors import BackendFaultError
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
    "Backend",
    "BackendFaultError",
    "Buffer",
    "CancelToken",
    "Contraction",
    "Dim",
    "GroupedContraction",
    "HostMemory",
    "Instruction",
    "Kernel",
    "Launch",
    "Map",
    "Matrices",
    "Placement",
    "Program",
    "Reduction",
    "Settings",
    "Table",
    "get_backend",
    "prepare",
    "register",
]

"""Compiles functions for this processor, through the disk cache, and keeps them loaded."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from tilewise.compute.cache import cached
from tilewise.compute.cpu.native import libm
from tilewise.compute.cpu.native.function import Function
from tilewise.compute.cpu.native.host import host_target
from tilewise.errors import CompileError


def _digest_of_sources(*patterns: str) -> str:
    root = Path(__file__).parents[3]
    paths = sorted(path for pattern in patterns for path in root.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


# All that takes part in writing kernels. It is read now, as it may be upgraded while this runs.
_WRITERS = _digest_of_sources("compute/cpu/**/*.py", "tables/*.py", "dtypes.py")
_addresses: dict[Hashable, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child must not inherit a compiler that another thread was in the middle of using.
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compiled(build: Callable[..., Function], *args: Hashable) -> int:
    """The address of the function that ``build(*args)`` describes, valid until the process ends.

    The disk cache knows the arguments by their ``repr``, which must therefore be complete.
    """
    key = (build, *args)
    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _load(build, args)
    return _addresses[key]


def _load(build: Callable[..., Function], args: tuple[Hashable, ...]) -> int:
    """Writing a function takes far longer than loading it, so the digest of its text is cached."""
    label, function = build.__name__.strip("_"), cache(lambda: build(*args))
    key = repr(
        (build.__module__, build.__qualname__, args, _WRITERS, host_target(), libm.edition())
    )
    digest = cached("cpu", key, lambda: hashlib.sha256(function().text(label).encode()).digest())
    return loaded(label, digest.hex(), lambda name: object_code(function().text(name), label))


def loaded(label: str, description: str, emit: Callable[[str], bytes]) -> int:
    """The address of a function whose object code ``emit`` makes, given the name it must have."""
    digest = hashlib.sha256(description.encode()).hexdigest()
    name = f"{label}_{digest[:24]}"
    with _lock:
        engine = _engine()
        if not (address := engine.get_function_address(name)):
            key = repr((digest, host_target(), _toolchain()))
            code = cached("cpu", key, lambda: emit(name))
            libm.link(code)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(name)
    if not address:
        raise CompileError(f"the CPU kernel {label!r} could not be loaded")
    return int(address)


@cache
def _toolchain() -> tuple[object, ...]:
    """LLVM, llvmlite (whose version follows Numba's) and this file's choice of passes."""
    source = hashlib.sha256(Path(__file__).read_bytes()).digest()
    return llvm.llvm_version_info, llvmlite.__version__, source


def object_code(text: str, label: str) -> bytes:
    machine, tuning = compiler()
    try:
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # Kernels come vectorised and unrolled, so tidying is all that they need.
        passes = llvm.create_new_module_pass_manager()
        passes.add_always_inliner_pass()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_dead_code_elimination_pass()
        passes.run(module, llvm.create_pass_builder(machine, tuning))
        return bytes(machine.emit_object(module))
    except RuntimeError as error:
        raise CompileError(f"the CPU kernel {label!r} did not compile: {error}") from error


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    triple, processor, features = host_target()
    relocation = "static" if triple.startswith("x86") else "default"
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=processor, features=features, opt=2, reloc=relocation, codemodel="jitdefault", jit=True
    )


@cache
def compiler() -> tuple[Any, Any]:
    """LLVM's target machine for this processor, and the tuning of its passes."""
    return _target_machine(), llvm.create_pipeline_tuning_options(speed_level=1)


@cache
def _engine() -> Any:
    machine = _target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    # Workers may still be running its code while the interpreter shuts down.
    engine.close = engine._dispose = lambda: None
    return engine

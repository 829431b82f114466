"""From annotated Python functions to object code that needs neither Numba nor Python to run."""

import inspect
import operator
from functools import cache
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import extending, types

from tilewise.compute.cpu.native.jit import compiler
from tilewise.compute.host_kernel import element_type, globals_used
from tilewise.errors import CompileError

_OPTIONS = {"error_model": "numpy", "boundscheck": False, "_nrt": False}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}


def object_code(function: Any, ranged: bool, name: str) -> bytes:
    """A C function ``name(arguments, begin, end, thread)``; each argument takes 8 bytes."""
    try:
        entry = _entry(function, ranged)
    except Exception as error:  # not all that Numba raises is a NumbaError
        raise CompileError(f"the kernel {function.__name__} did not compile: {error}") from error
    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == entry.native_name:
            value.name = name
        elif not value.is_declaration:
            value.linkage = "internal"
    machine, tuning = compiler()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, tuning))
    if any(each.name.startswith(("numba", "NRT", "Py")) for each in module.functions):
        raise CompileError(f"the kernel {function.__name__} may raise or allocate")
    return bytes(machine.emit_object(module))


def _entry(function: Any, ranged: bool) -> Any:
    body, kinds = _jitted(function), _parameters(function)
    unpack = _unpacker(types.Tuple(kinds[3:] if ranged else kinds))

    def over_range(arguments: Any, begin: int, end: int, thread: int) -> int:
        body(begin, end, thread, *unpack(arguments))
        return 0

    def for_result(arguments: Any, begin: int, end: int, thread: int) -> Any:
        return body(*unpack(arguments))

    def for_effect(arguments: Any, begin: int, end: int, thread: int) -> int:
        body(*unpack(arguments))
        return 0

    silent = function.__annotations__["return"] is None
    signature = types.int64(types.voidptr, *[types.int64] * 3)
    chosen = over_range if ranged else for_effect if silent else for_result
    return numba.cfunc(signature, **_OPTIONS)(chosen)


@cache
def _jitted(function: Any) -> Any:
    """A copy whose callees are compiled too. One signature each keeps compilation short."""
    scope = {
        name: _jitted(value) if isinstance(value, FunctionType) else value
        for name, value in globals_used(function).items()
    }
    copy = FunctionType(function.__code__, {"__name__": function.__module__, **scope})
    signature = _type(function.__annotations__["return"])(*_parameters(function))
    bare = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "no_rewrites": True}
    return numba.njit(signature, forceinline=True, **bare, **_OPTIONS)(copy)


def _parameters(function: Any) -> list[Any]:
    return [_type(each.annotation) for each in inspect.signature(function).parameters.values()]


def _type(kind: Any) -> Any:
    if kind is None:
        return types.void
    if hasattr(kind, "_fields"):
        return types.BaseTuple.from_types([*map(_type, kind.__annotations__.values())], kind)
    return _SCALARS.get(kind) or _Pointer(numba.from_dtype(element_type(kind)))


def _unpacker(arguments: Any) -> Any:
    def unpack(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            record = context.get_value_type(arguments)
            return builder.load(builder.bitcast(values[0], record.as_pointer()))

        return arguments(address), emit

    return extending.intrinsic(unpack)


class _Pointer(types.Type):
    """Unlike an array it has no shape and no reference count, and loads widen to 64 bits."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(f"tilewise_pointer({dtype})")
        self.dtype = dtype
        self.wide = types.float64 if isinstance(dtype, types.Float) else types.int64


def _pointer_model(manager: Any, pointer: _Pointer) -> Any:
    element = manager.lookup(pointer.dtype).get_value_type()
    return extending.models.PrimitiveModel(manager, pointer, element.as_pointer())


def _type_getitem(_: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        if not isinstance(pointer, _Pointer):
            return None
        return pointer if isinstance(index, types.SliceType) else pointer.wide

    return typer


def _type_setitem(_: Any) -> Any:
    return lambda pointer, index, value: types.void if isinstance(pointer, _Pointer) else None


def _element(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    index = context.cast(builder, values[1], signature.args[1], types.int64)
    return builder.gep(values[0], [index], inbounds=True)


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = builder.load(_element(context, builder, signature, values))
    return context.cast(builder, value, signature.args[0].dtype, signature.return_type)


def _store(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    value = context.cast(builder, values[2], signature.args[2], signature.args[0].dtype)
    builder.store(value, _element(context, builder, signature, values))
    return context.get_dummy_value()


def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    start = context.make_helper(builder, signature.args[1], values[1]).start
    return builder.gep(values[0], [start], inbounds=True)


extending.register_model(_Pointer)(_pointer_model)
extending.type_callable(operator.getitem)(_type_getitem)
extending.type_callable(operator.setitem)(_type_setitem)
extending.lower_builtin(operator.getitem, _Pointer, types.Integer)(_load)
extending.lower_builtin(operator.getitem, _Pointer, types.SliceType)(_advance)
extending.lower_builtin(operator.setitem, _Pointer, types.Integer, types.Any)(_store)

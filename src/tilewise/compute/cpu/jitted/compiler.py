"""From annotated Python functions to object code that needs neither Numba nor Python to run."""

import operator
from functools import cache
from types import FunctionType
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import extending, types

from tilewise.compute.cpu.jitted.inspection import (
    annotations_of,
    describe,
    element_type,
    globals_used,
    signature_of,
)
from tilewise.compute.cpu.native.jit import compiler
from tilewise.errors import CompileError

_OPTIONS = {
    "_nrt": False,
    "error_model": "numpy",
    "forceinline": True,
    "no_cfunc_wrapper": True,
    "no_cpython_wrapper": True,
    "no_rewrites": True,
}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}


def object_code(function: Any, ranged: bool, name: str) -> bytes:
    """A C function ``name(arguments, begin, end, thread)``; each argument takes 8 bytes."""
    if numba.config.DISABLE_JIT:
        raise CompileError(f"the kernel {function.__name__} needs Numba; unset NUMBA_DISABLE_JIT")
    try:
        (result,) = _jitted(function).overloads.values()
        module = llvm.parse_assembly(result.library.get_llvm_str())
    except Exception as error:  # not all that Numba raises is a NumbaError
        raise CompileError(f"the kernel {function.__name__} did not compile: {error}") from error
    module.link_in(llvm.parse_assembly(_entry(module, result.fndesc.mangled_name, ranged, name)))
    for value in (*module.functions, *module.global_variables):
        if value.name != name and not value.is_declaration:
            value.linkage = "internal"
    machine, tuning = compiler()
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, tuning))
    # Exceptions are pickled into constants, and all else that needs Python calls its runtime.
    symbols = (each.name for each in (*module.functions, *module.global_variables))
    if any(symbol.startswith(("numba", "NRT", "Py", ".const.pickle")) for symbol in symbols):
        raise CompileError(f"the kernel {function.__name__} may raise or allocate")
    return bytes(machine.emit_object(module))


def _entry(module: Any, body: str, ranged: bool, name: str) -> str:
    """Numba passes places for the result and for an exception, and then each tuple's members.

    A ``cfunc`` could make this call too, but it would optimise and compile the body once more.
    """
    kinds = [str(each.type) for each in module.get_function(body).arguments]
    given = ["%result", "%exception", *(["%begin", "%end", "%thread"] if ranged else [])]
    loads = []
    for word, kind in enumerate(kinds[len(given) :]):
        loads.append(f"%at{word} = getelementptr i64, ptr %arguments, i64 {word}")
        loads.append(f"%word{word} = load {kind}, ptr %at{word}, align 1")
        given.append(f"%word{word}")
    listed = ", ".join(f"{kind} {value}" for kind, value in zip(kinds, given, strict=True))
    return "\n".join(
        [
            f'target datalayout = "{module.data_layout}"',
            f'declare i32 @"{body}"({", ".join(kinds)})',
            f"define i64 @{name}(ptr %arguments, i64 %begin, i64 %end, i64 %thread) {{",
            *("%result = alloca i64", "%exception = alloca ptr", "store i64 0, ptr %result"),
            *loads,
            f'%status = call i32 @"{body}"({listed})',
            *("%value = load i64, ptr %result", "ret i64 %value", "}"),
        ]
    )


def _jitted(function: Any) -> Any:
    return _jitted_as(function, describe(function))  # its globals may have changed


@cache
def _jitted_as(function: Any, description: str) -> Any:
    """A copy whose callees are compiled too. One signature each keeps compilation short."""
    scope = {
        name: _jitted(value) if isinstance(value, FunctionType) else value
        for name, value in globals_used(function).items()
    }
    copy = FunctionType(function.__code__, {"__name__": function.__module__, **scope})
    *parameters, result = map(_type, signature_of(function))
    return numba.njit(result(*parameters), **_OPTIONS)(copy)


def _type(kind: Any) -> Any:
    if kind is None:
        return types.void
    if hasattr(kind, "_fields"):
        return types.BaseTuple.from_types([*map(_type, annotations_of(kind).values())], kind)
    return _SCALARS.get(kind) or _Pointer(numba.from_dtype(element_type(kind)))


class _Pointer(types.Type):  # type: ignore[misc]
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

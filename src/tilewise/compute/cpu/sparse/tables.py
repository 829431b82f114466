"""Tables of indices in 32 or 64 bits, as kernels read and write them."""

from tilewise.compute.cpu.native.values import Operand, Type, Value
from tilewise.dtypes import DType


def index_at(table: Value, place: Operand, index: DType) -> Value:
    stored = (table + place * index.itemsize).load(Type(f"i{8 * index.itemsize}"))
    return stored.convert("zext", "i64")


def set_index(table: Value, place: Value, index: DType, number: Value) -> None:
    (table + place * index.itemsize).store(number.convert("trunc", f"i{8 * index.itemsize}"))

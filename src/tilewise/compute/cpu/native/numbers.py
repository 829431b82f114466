"""Vectors of each element type: how they lie in memory, and how they convert as NumPy's do."""

from typing import TypeAlias

from tilewise.compute.cpu.native.host import has_feature, is_arm
from tilewise.compute.cpu.native.values import Type, Value
from tilewise.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, DType, is_half, real_type

# One vector, or the real and the imaginary one. Booleans are bits, and 16-bit floats are integers.
Number: TypeAlias = tuple[Value, ...]


def scalar_of(dtype: DType) -> str:
    """LLVM's type for one stored lane."""
    size = real_type(dtype).itemsize
    return {4: "float", 8: "double"}[size] if dtype.kind in "fc" and size > 2 else f"i{8 * size}"


def parts_of(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def stored_type(dtype: DType, count: int) -> Type:
    return Type(scalar_of(dtype), count * parts_of(dtype))


def decode(stored: Value, dtype: DType) -> Number:
    if dtype.kind == "c":
        return tuple(stored.shuffle(range(part, stored.type.lanes, 2)) for part in (0, 1))
    return (stored.differs(0) if dtype == BOOL else stored,)


def encode(number: Number, dtype: DType) -> Value:
    if dtype.kind == "c":
        real, imaginary = number
        lanes = real.type.lanes
        return real.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], imaginary)
    return number[0].convert("zext", "i8") if dtype == BOOL else number[0]


def cast(number: Number, source: DType, target: DType) -> Number:
    if source == target:
        return number
    if is_half(source):
        return cast((widen_half(number[0], source),), FLOAT32, target)
    if target == BOOL:
        return (number[0].differs(0) | number[-1].differs(0),)
    if is_half(target):
        x = number[0]
        if x.type.bits == 64 and not x.type.is_float:
            x = _fit_double(x, source)
        if x.type.bits > 16 and x.type.scalar != "float":
            return (_narrow_half(_round_to_odd(_convert(x, source, FLOAT64)), target),)
        return (_narrow_half(_convert(x, source, FLOAT32), target),)
    parts = [_convert(part, source, target) for part in number[: parts_of(target)]]
    return tuple(parts) if len(parts) == parts_of(target) else (parts[0], parts[0].like(0))


def _convert(x: Value, source: DType, target: DType) -> Value:
    scalar, signed = scalar_of(target), source.kind == "i"
    wider = Type(scalar).bits > x.type.bits
    if Type(scalar).is_float:
        if x.type.is_float:
            return x.convert("fpext" if wider else "fptrunc", scalar)
        return x.convert("sitofp" if signed else "uitofp", scalar)
    if not x.type.is_float:
        return x.convert(("sext" if signed else "zext") if wider else "trunc", scalar)
    # Through a signed integer that holds the target's range, so that small negatives wrap round.
    whole = x.convert("fptosi", "i32" if target.itemsize + (target.kind == "u") <= 4 else "i64")
    if target.kind == "u" and target.itemsize == 8:
        whole = (x < 0).select(whole, x.convert("fptoui", "i64"))
    return x.code.emit(whole.type, f"freeze {whole}").convert("trunc", scalar)


def _converts_halves() -> bool:
    """Without the instructions LLVM would call a run-time library that may be absent."""
    return has_feature("f16c") or is_arm()


def widen_half(bits: Value, dtype: DType) -> Value:
    if dtype == FLOAT16 and _converts_halves():
        return bits.convert("bitcast", "half").convert("fpext", "float")
    word = bits.convert("zext", "i32")
    if dtype != FLOAT16:
        return (word << 16).convert("bitcast", "float")
    magnitude = (word & 0x7FFF) << 13
    scaled = (magnitude.convert("bitcast", "float") * 2.0**112).convert("bitcast", "i32")
    scaled = (magnitude >= 0x7C00 << 13).select(magnitude | 0x7F800000, scaled)
    return (scaled | (word & 0x8000) << 16).convert("bitcast", "float")


def _narrow_half(x: Value, dtype: DType) -> Value:
    """Round a float32 to nearest, ties to even."""
    if dtype == FLOAT16 and _converts_halves():
        return x.convert("fptrunc", "half").convert("bitcast", "i16")
    word = x.convert("bitcast", "i32")
    if dtype != FLOAT16:
        rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16
        return x.differs(x).select(word >> 16 & 0x8000 | 0x7FC0, rounded).convert("trunc", "i16")
    size, magnitude = x.apply("fabs"), word & 0x7FFFFFFF
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    # Adding a half leaves a subnormal's rounded digits in the lowest bits.
    subnormal = (size + 0.5).convert("bitcast", "i32") - 0x3F000000
    rounded = (size < 2.0**-14).select(subnormal, normal).min(0x7C00)
    rounded = x.differs(x).select(rounded.like(0x7E00), rounded)
    return (rounded | word >> 16 & 0x8000).convert("trunc", "i16")


def _fit_double(x: Value, dtype: DType) -> Value:
    """A 64-bit integer rounded to odd at a digit that a float64 still holds."""
    small = (x < 1 << 53) & (x >= (-(1 << 53) if dtype.kind == "i" else 0))
    return small.select(x, (x | (x & 0x7FF) + 0x7FF) & -0x800)


def _round_to_odd(x: Value) -> Value:
    """The float32 from which a second rounding gives the same as a single one from ``x``."""
    nearest = x.convert("fptrunc", "float")
    back, word = nearest.convert("fpext", "double"), nearest.convert("bitcast", "i32")
    truncated = word - (back.apply("fabs") > x.apply("fabs")).convert("zext", "i32")
    return (truncated | back.differs(x).convert("zext", "i32")).convert("bitcast", "float")

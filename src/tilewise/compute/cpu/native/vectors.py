"""Joining and transposing vectors. An element is ``parts`` neighbouring lanes: two if complex."""

from collections.abc import Sequence

from tilewise.compute.cpu.native.values import VOID, Type, Value


def concatenate(vectors: Sequence[Value]) -> Value:
    """Join a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    half = len(vectors) // 2
    low, high = concatenate(vectors[:half]), concatenate(vectors[half:])
    return low.shuffle(range(2 * low.type.lanes), high)


def transposed_depth(itemsize: int) -> int:
    """Elements in one load of a transposition: 128 bits, within which shuffles are cheap."""
    return min(16 // itemsize, 4)


def load_transposed(rows: Sequence[Value], scalar: str, parts: int, depth: int) -> list[Value]:
    """Read ``depth`` elements at each address; vector ``t`` holds element ``t`` of every row.

    Loads put each piece straight into its 128-bit lane, which leaves only shuffles within lanes.
    """
    pieces = [row.load(Type(scalar, depth * parts)) for row in rows]
    if len(rows) < depth:
        whole = concatenate(pieces)
        starts = range(0, len(rows) * depth * parts, depth * parts)
        return [
            whole.shuffle([start + t * parts + part for start in starts for part in range(parts)])
            for t in range(depth)
        ]
    vectors = [concatenate(pieces[t::depth]) for t in range(depth)]
    half, lanes = depth // 2, len(rows) * parts
    for _ in range(depth.bit_length() - 1):
        vectors = [
            vectors[t].shuffle(
                [
                    source + (piece + side + element) * parts + part
                    for piece in range(0, len(rows), depth)
                    for element in range(half)
                    for source in (0, lanes)
                    for part in range(parts)
                ],
                vectors[t + half],
            )
            for t in range(half)
            for side in (0, half)
        ]
    return vectors


def end_lanes(count: Value, lanes: int) -> Value:
    """The mask of the first ``count`` lanes, or of the last ``-count``."""
    index, bound = (
        count.code.vector(range(lanes), "i32"),
        count.convert("trunc", "i32").splat(lanes),
    )
    return (index < bound) | ((bound < 0) & (index >= bound + lanes))


def load_masked(address: Value, type: Type, mask: Value | None) -> Value:
    if mask is None:
        return address.load(type)
    code = address.code
    alignment, zero = code.constant(1, Type("i32")), code.constant(0, type)
    return code.intrinsic(f"masked.load.{type.suffix}.p0", type, address, alignment, mask, zero)


def store_masked(address: Value, value: Value, mask: Value) -> None:
    code = address.code
    alignment = code.constant(1, Type("i32"))
    code.intrinsic(f"masked.store.{value.type.suffix}.p0", VOID, value, address, alignment, mask)

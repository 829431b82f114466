"""The planner's memory: lists, numberings, and the calls that it writes.

A *handle* is a position in the workspace. A list's handle leads to its length and then its items.
"""

from typing import Any, TypeAlias

Words: TypeAlias = Any  # an array of 64-bit integers


class Declined(Exception):
    """The statement is too large for this planner, or needs what it cannot do."""


# The head of the workspace. What Python reads after planning comes first.
WANTED_STEP, WANTED_MASK, SCRATCH, MOST_THREADS, IN_PLACE, ELEMENTS, OUTPUT_WORDS = range(7)
RESULT_TABLE, USED, REPORT, RECORDS = range(7, 11)
TOP, TABLES, FIXUPS, CALLS, MOST_PLACES, SCALAR_BYTES, FLOPS, BYTES = range(11, 19)
THREADS, CUTS, SHIFTS, MASKS, TARGET, RESULT, PARITIES = range(19, 26)
# Then comes the recipe, which starts with these.
INDICES, LEAVES, STEPS, RESULT_INDICES, RESULT_ITEMSIZE, IS_SPARSE, HAS_TARGET = range(26, 33)
MOST_TERMS, MOST_BYTES, LISTS_TABLES, MAY_MERGE, RECIPE_END = range(33, 38)
WORKSPACE_WORDS = 1 << 21
MOST_CELLS, MOST_PAIRS = 1 << 14, 1 << 14  # of one tensor, and of one product

# The addresses that calls are given, before those of the operands.
ARENA_SLOT, RESULT_SLOT = 0, 1
_SCALARS_SLOT = -1
_NANOSECONDS_EACH = 8000  # that a thread must have to do to be worth waking
_ODD = -7046029254386353131  # 2⁶⁴ over the golden ratio


def take(w: Words, count: int) -> int:
    """A handle on words that may hold anything."""
    start: int = w[TOP]
    if start + count > WORKSPACE_WORDS:
        raise Declined
    w[TOP] = start + count
    return start


def zeros(w: Words, count: int) -> int:
    start = take(w, count)
    for n in range(start, start + count):
        w[n] = 0
    return start


def new_list(w: Words, most: int) -> int:
    handle = take(w, most + 2) + 1
    w[handle - 1], w[handle] = most, 0
    return handle


def extend(w: Words, items: int, count: int) -> int:
    """The position of so many more items."""
    start: int = items + 1 + w[items]
    if w[items] + count > w[items - 1]:
        raise Declined
    w[items] += count
    return start


def push(w: Words, items: int, item: int) -> int:
    position = extend(w, items, 1)
    w[position] = item
    return position


def sort(w: Words, items: int) -> None:
    """Shell's sort, which is quick on what is nearly sorted."""
    gap = w[items]
    while gap > 1:
        gap = max(gap * 5 // 11, 1)
        for n in range(items + 1 + gap, items + 1 + w[items]):
            item, place = w[n], n
            while place - gap > items and w[place - gap] > item:
                w[place] = w[place - gap]
                place -= gap
            w[place] = item


def mixed(key: int) -> int:
    """A hash that is never negative."""
    key = (key + 1) * _ODD
    return ((key ^ (key >> 29)) * _ODD >> 1) & ((1 << 62) - 1)


def new_numbering(w: Words, most: int) -> int:
    """A list of distinct keys with a hash table behind it, so that a key's number is its place."""
    slots = 4
    while slots < 2 * most:
        slots *= 2
    table = zeros(w, slots)
    start = take(w, 2)
    w[start], w[start + 1] = table, slots - 1
    return new_list(w, most)


def _slot(w: Words, keys: int, key: int) -> int:
    table, mask = w[keys - 3], w[keys - 2]
    slot: int = (key * _ODD >> 40) & mask
    while w[table + slot] and w[keys + w[table + slot]] != key:
        slot = (slot + 1) & mask
    return int(table + slot)


def find(w: Words, keys: int, key: int) -> int:
    """The key's number, or -1."""
    return int(w[_slot(w, keys, key)] - 1)


def number(w: Words, keys: int, key: int) -> int:
    """The key's number, which is the next one if the key is new."""
    slot = _slot(w, keys, key)
    if not w[slot]:
        w[slot] = push(w, keys, key) - keys
    return int(w[slot] - 1)


def useful_threads(w: Words, nanoseconds: int) -> int:
    return int(max(1, min(w[THREADS], nanoseconds // _NANOSECONDS_EACH)))


def begin_call(w: Words, kernel: int, tasks: int, threads: int, inputs: int, plan: int) -> None:
    """A record as ``native.calls`` has it. Its places follow, and then ``plan`` words."""
    start = extend(w, w[RECORDS], 5)
    w[start], w[start + 1], w[start + 2] = kernel, tasks, min(threads, tasks)
    w[start + 3], w[start + 4] = 3 + inputs, 8 * plan
    w[CALLS] += 1
    w[MOST_PLACES] = max(w[MOST_PLACES], 3 + inputs)
    w[MOST_THREADS] = max(w[MOST_THREADS], min(threads, tasks))


def add_place(w: Words, slot: int, start: int) -> None:
    push(w, w[RECORDS], slot)
    push(w, w[RECORDS], start)


def add_scalars(w: Words, owner: int, nbytes: int) -> None:
    """The place of a call's scalars; Python supplies those of each ``owner`` in turn."""
    add_place(w, _SCALARS_SLOT, w[SCALAR_BYTES])
    if nbytes:
        push(w, w[USED], owner)
        w[SCALAR_BYTES] += nbytes


def add_address(w: Words, position: int) -> None:
    """A plan's field that points to a position among the tables."""
    push(w, w[FIXUPS], push(w, w[RECORDS], position))

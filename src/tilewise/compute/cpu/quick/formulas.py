"""A recipe's elementwise steps. As in ``plan.fuse``, cells go by which inputs store them."""

from tilewise.compute.cpu.quick.boxes import (
    COUNT,
    KERNEL,
    OPERANDS,
    PRESENT,
    READS,
    SIZE,
    add_box,
    begin_boxes,
    call_map,
    new_boxes,
    part_boxes,
    traffic,
)
from tilewise.compute.cpu.quick.cells import (
    KEYS,
    OFFSET,
    STRIDES,
    lay_out,
    mask_of,
    packed,
    row_at,
    row_of,
    whole_grid,
)
from tilewise.compute.cpu.quick.results import result
from tilewise.compute.cpu.quick.signs import is_negated
from tilewise.compute.cpu.quick.words import (
    INDICES,
    RECORDS,
    TABLES,
    WANTED_MASK,
    WANTED_STEP,
    Declined,
    Words,
    add_address,
    extend,
    new_list,
    new_numbering,
    number,
    push,
    sort,
    take,
    zeros,
)

# A step. Its value is absent wherever all its ``SPANNING`` inputs are, if it has such.
KIND, NUMBER, STEP_ITEMSIZE, INPUTS, _ALL, _KEPT, _SPANNING, _FORMULAS, _MOST_SUMMED = range(9)
_SIGNS = 9
MAP, REDUCE, PAIR, STORE = range(4)  # the kinds; the last is a map into the result
_APART = 1 << 32  # keeps a group's number above that of a cell
_REDUCE_PLAN = 9  # fields
TOTALS_BYTES = 46 << 10  # that the kernel keeps on its stack


def elementwise(w: Words, step: int, registers: int) -> int:
    inputs, indices = w[step + INPUTS], w[step + _ALL]
    candidates = _candidates(w, step, registers)
    keys, formulas = new_numbering(w, w[candidates]), take(w, w[candidates])
    used, formula = new_numbering(w, min(w[candidates], w[w[step + _FORMULAS]])), 0
    for cell in range(candidates + 1, candidates + 1 + w[candidates]):
        present = 0
        for n in range(w[inputs]):
            present |= (row_at(w, w[registers + w[inputs + 1 + n]], w[cell]) > 0) << n
        present |= is_negated(w, w[step + _SIGNS], w[cell]) << w[inputs]
        if not formula or w[formula + PRESENT] != present:
            formula = _formula(w, step, present)
        if w[formula + KERNEL]:
            w[formulas + number(w, keys, w[cell])] = formula
            number(w, used, formula)
    if w[step + KIND] == REDUCE:
        if w[used] != 1:
            raise Declined
        return _reduced(w, step, w[used + 1], keys, registers)
    out = (
        result(w, keys)
        if w[step + KIND] == STORE
        else packed(w, keys, indices, w[step + STEP_ITEMSIZE])
    )
    for n in range(used + 1, used + 1 + w[used]):
        own = new_list(w, w[keys])
        for cell in range(w[keys]):
            if w[formulas + cell] == w[n]:
                push(w, own, w[keys + 1 + cell])
        call_map(w, w[n], own, indices, _tensors(w, step, w[n], out, registers))
    return out


def _candidates(w: Words, step: int, registers: int) -> int:
    spanning, count = w[step + _SPANNING], 0
    if not w[spanning]:
        return whole_grid(w, w[step + _ALL])
    for n in range(spanning + 1, spanning + 1 + w[spanning]):
        count += w[w[w[registers + w[n]] + KEYS]]
    keys = new_numbering(w, count)
    for n in range(spanning + 1, spanning + 1 + w[spanning]):
        own = w[w[registers + w[n]] + KEYS]
        for cell in range(own + 1, own + 1 + w[own]):
            number(w, keys, w[cell])
    return keys


def _formula(w: Words, step: int, present: int) -> int:
    """The formula for these inputs. One that the recipe lacks is asked of Python."""
    formulas = w[step + _FORMULAS]
    for n in range(formulas + 1, formulas + 1 + w[formulas]):
        if w[w[n] + PRESENT] == present:
            return int(w[n])
    w[WANTED_STEP], w[WANTED_MASK] = w[step + NUMBER], present
    raise Declined


def _tensors(w: Words, step: int, formula: int, out: int, registers: int) -> int:
    reads = w[formula + READS]
    tensors = new_list(w, 1 + w[reads])
    push(w, tensors, out)
    for n in range(reads + 1, reads + 1 + w[reads]):
        push(w, tensors, w[registers + w[w[step + INPUTS] + 1 + w[n]]])
    return tensors


def _reduced(w: Words, step: int, formula: int, keys: int, registers: int) -> int:
    """Each cell of the output is a group of boxes, which add to totals laid out as that cell is."""
    kept, itemsize, groups = w[step + _KEPT], w[step + STEP_ITEMSIZE], new_numbering(w, w[keys])
    members, mask = new_list(w, w[keys]), mask_of(w, kept)
    for cell in range(w[keys]):
        push(w, members, number(w, groups, w[keys + 1 + cell] & mask) * _APART + cell)
    sort(w, members)
    out, count = packed(w, groups, kept, itemsize), w[groups]
    tensors, totals = _tensors(w, step, formula, out, registers), zeros(w, STRIDES + w[INDICES])
    first, sizes = extend(w, w[TABLES], count + 1), extend(w, w[TABLES], count)
    copies, bounds = extend(w, w[TABLES], count * 9), extend(w, w[TABLES], 2)
    boxes, group = new_boxes(w, w[step + _ALL], tensors, True), -1
    w[w[boxes + OPERANDS]], w[bounds], w[bounds + 1] = totals, 0, count
    for member in range(members + 1, members + 1 + w[members]):
        key = w[keys + 1 + w[member] % _APART]
        if w[member] // _APART > group:
            group += 1
            w[first + group], w[sizes + group] = w[boxes + COUNT], lay_out(w, totals, key, kept, 1)
            _copy_totals(w, copies + 9 * group, row_of(w, out, group), w[sizes + group], itemsize)
            part_boxes(w, boxes)
        for n in range(1, w[tensors]):
            w[w[boxes + OPERANDS] + n] = row_at(w, w[tensors + 1 + n], key)
        add_box(w, boxes, key, True)
    w[first + count] = w[boxes + COUNT]
    if w[boxes + SIZE] > w[step + _MOST_SUMMED]:
        raise Declined
    traffic(w, boxes)
    begin_boxes(w, boxes, formula, tensors, out, 1, _REDUCE_PLAN)
    add_address(w, first)
    add_address(w, copies)
    push(w, w[RECORDS], 1)
    add_address(w, sizes)
    add_address(w, bounds)
    push(w, w[RECORDS], False)
    push(w, w[RECORDS], False)
    return out


def _copy_totals(w: Words, box: int, row: int, size: int, itemsize: int) -> None:
    if size * itemsize > TOTALS_BYTES:
        raise Declined
    w[box + 1], w[box + 2] = w[row + OFFSET] * itemsize, 0
    w[box + 3], w[box + 4], w[box + 5] = size, itemsize, itemsize
    w[box + 6], w[box + 7], w[box + 8] = 1, 0, 0

"""Plans that measure each stored tile of one array."""

from typing import Literal, TypeAlias

import numpy as np

from tilewise.dtypes import BOOL, COMPLEX128, FLOAT64, DType
from tilewise.ir.nodes import Operand
from tilewise.plan.steps import TARGET, Plan, Step
from tilewise.structure.axis import make_tiling
from tilewise.structure.blocks import Blocks
from tilewise.structure.layout import dense_layout
from tilewise.tables import Instruction, Placement
from tilewise.tables.build import make_reduction
from tilewise.tables.program import copy_program

Measure: TypeAlias = Literal["nonzero", "squared_norm", "abs_max"]


def measure_tiles(tiles: Blocks, dtype: DType, measure: Measure) -> Plan:
    """A vector with one value for each tile."""
    if measure == "nonzero":
        program = copy_program(dtype, BOOL)
    else:
        program = copy_program(dtype, COMPLEX128 if dtype.kind == "c" else FLOAT64)
        program += (
            Instruction("abs" if measure == "abs_max" else "abs2", FLOAT64, (len(program) - 1,)),
        )
    count, result_dtype = len(tiles.offsets), program[-1].dtype
    result = dense_layout(make_tiling(max(count, 1), [count]))
    if not count:
        return Plan((), result, result_dtype, in_place=False)
    table = make_reduction(
        "max" if measure == "abs_max" else "sum",
        program,
        tiles.pattern.extents,
        Placement(np.arange(count), np.zeros_like(tiles.strides)),
        [Placement(tiles.offsets, tiles.strides)],
        kept=0,
    )
    out, source = Operand(result_dtype, (), TARGET, result.blocks), Operand(dtype, (), 1, tiles)
    return Plan((Step(table, out, (source,)),), result, result_dtype, in_place=False)

"""Opening the cut task, and running its passes."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tilewise import InvalidError
from tilewise.compute import CancelToken, Context, Implementation, Task
from tilewise.logic.arrays import NONE, as_words
from tilewise.logic.cuts.kernel import SCRATCH, cut_pass
from tilewise.logic.cuts.lookup import MAX_LEAVES
from tilewise.logic.cuts.problem import CheckedCuts, CutProblem, check_cuts
from tilewise.logic.cuts.state import SIXTEENTHS, Cuts, Goal, Literals, Pass
from tilewise.logic.handle import LevelHandle, OpenSite, Resident, on_cuda, on_host
from tilewise.logic.site import Kernel


def cut_kernel(max_cuts: int, max_leaves: int) -> Kernel:
    macros = (f"CUTS={max_cuts}", f"LEAVES={max_leaves}")
    return Kernel(
        cut_pass, "cuts/cuts.cu", "cut_pass", macros, SCRATCH, nanoseconds=1500, block_threads=32
    )


class _ResidentCuts(Resident):
    def __init__(self, open_site: OpenSite, problem: CheckedCuts, context: Context) -> None:
        self.kernel = cut_kernel(problem.max_cuts, problem.max_leaves)
        self.site = site = open_site(context, problem.levels, self.kernel)
        places, literals = (self.nodes, problem.max_cuts), (self.nodes, 2)
        self.outputs = {
            "cut_sizes": site.full(places, 0, np.uint8),
            "cut_leaves": site.full((*places, MAX_LEAVES), 0, np.uint32),
            "cut_truths": site.full(places, 0, np.int64),
            "matches": site.full(literals, 0, np.uint32),
            "operands": site.full((*literals, MAX_LEAVES), 0, np.uint32),
            "arrivals": site.full(literals, 0, np.uint32),
            "flows": site.full(literals, 0, np.int64),
        }
        sizes, leaves, truths, *choices = self.outputs.values()
        inputs = int(problem.levels[1])
        fanouts = np.bincount(problem.fanins[inputs:].ravel() >> 1, minlength=self.nodes)
        references = np.repeat(np.maximum(fanouts, 1) * SIXTEENTHS, 2).astype(np.uint32)
        self.defaults = Pass(
            site.hold(problem.fanins),
            inputs,
            problem.max_leaves,
            site.hold_record(problem.lookup),
            Cuts(sizes, leaves, truths, problem.max_cuts),
            Literals(*choices),
            Goal(site.full(literals, NONE, np.uint32), site.hold(references), False, False),
        )


_TASK = Task(
    "cut pass",
    {"exact": "integers, equal byte for byte on every back end and for any number of threads"},
    {
        "cpu": Implementation(partial(_ResidentCuts, on_host)),
        "cuda": Implementation(partial(_ResidentCuts, on_cuda)),
    },
)


class CutPasses(LevelHandle[_ResidentCuts]):
    """An open cut task, as ``open_cuts`` returns it. A ``with`` block closes it at its end."""

    def run(
        self,
        primary: str = "delay",
        *,
        required: ArrayLike | None = None,
        references: ArrayLike | None = None,
    ) -> None:
        """Find every node's cuts, and a cell for each of its polarities.

        Args:
            primary: ``"delay"`` or ``"area"`` says whether arrival or area flow is the primary
                cost. The other is the secondary.
            required: The time by which each literal should arrive, of shape (nodes, 2), with
                ``NONE`` for no limit. A late choice ranks behind all that are in time, by how late
                it is, and yields to the last pass's if that is less late.
            references: How many readers share each literal's area flow, in sixteenths, of shape
                (nodes, 2). By default they are its node's fanouts.
        """
        if not isinstance(primary, str) or primary not in ("delay", "area"):
            raise InvalidError(f'the primary cost is "delay" or "area", not {primary!r}')
        with self._handle.use() as state:
            site, shape = state.site, (state.nodes, 2)
            deadlines, readers, *_ = state.defaults.goal
            if required is not None:
                deadlines = site.hold(as_words(required, "required", shape))
            if references is not None:
                readers = site.hold(as_words(references, "references", shape, least=1))
            may_keep = state.is_current and required is not None
            goal = Goal(deadlines, readers, primary == "area", may_keep)
            state.is_current = False
            site.sweep(state.kernel, state.defaults._replace(goal=goal))
            state.is_current = True

    def read(self, name: str, nodes: ArrayLike | None = None) -> NDArray[Any]:
        """Return one of the last pass's outputs, with a row for each node.

        | Output | A node's row | Meaning |
        |---|---|---|
        | ``cut_sizes`` | max_cuts | The number of leaves of each cut, best cut first, or 0. |
        | ``cut_leaves`` | max_cuts × 6 | Its leaves, ascending. Unused places are 0. |
        | ``cut_truths`` | max_cuts | Its truth table. |
        | ``matches`` | 2 | A row of the table, ``INPUT``, ``INVERTED``, or ``NONE`` for no match. |
        | ``operands`` | 2 × 6 | The literals that the match reads, in the order of the leaves. |
        | ``arrivals`` | 2 | The arrival of each polarity, which is ``NONE`` where the match is. |
        | ``flows`` | 2 | The area flow of each polarity. |

        Args:
            name: The output's name.
            nodes: The nodes to read; by default all.
        """
        values = super().read(name, nodes)
        return values.view(np.uint64) if name == "cut_truths" else values


def open_cuts(
    problem: CutProblem, device: str | None = None, *, cancel: CancelToken | None = None
) -> CutPasses:
    """Validate a problem of cut enumeration and matching, and put a copy of it on a device.

    Args:
        problem: The graph and the cells.
        device: The device; by default the ``device`` option decides.
        cancel: A token that stops a pass between levels.

    Examples:
        >>> nand = dict(functions=[[0x77777777] * 2], cells=[0], wiring=[0x20])
        >>> cells = dict(pins=[2], areas=[32], delays=[[10, 10, 0, 0, 0, 0]])
        >>> problem = tw.logic.CutProblem([0, 2, 3], [[0, 2]], **nand, **cells)
        >>> with tw.logic.open_cuts(problem) as cuts:
        ...     cuts.run("delay")
        ...     print(cuts.read("arrivals")[2, 1])
        10
    """
    return open_checked_cuts(check_cuts(problem), device, cancel)


def open_checked_cuts(
    problem: CheckedCuts, device: str | None, cancel: CancelToken | None = None
) -> CutPasses:
    return CutPasses(_TASK.open(problem, device, cancel=cancel))

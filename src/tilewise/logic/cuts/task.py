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
    """An open cut task; see :func:`open_cuts`."""

    def run(
        self,
        primary: str = "delay",
        *,
        required: ArrayLike | None = None,
        references: ArrayLike | None = None,
    ) -> None:
        """Find every node's cuts, and a cell for each of its polarities.

        Parameters
        ----------
        primary : "delay" or "area"
            Whether arrival or area flow is the primary cost. The other is the secondary.
        required : (nodes, 2), optional
            The time by which each literal should arrive. A choice that is late ranks behind all
            that are not, by how late it is, and yields to the last pass's if that is less late.
        references : (nodes, 2), optional
            In sixteenths, how many readers share each literal's area flow. By default, its node's
            fanouts in the graph.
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
        """One of the last pass's outputs, with a row for each of ``nodes``, by default all."""
        values = super().read(name, nodes)
        return values.view(np.uint64) if name == "cut_truths" else values


def open_cuts(
    problem: CutProblem, device: str | None = None, *, cancel: CancelToken | None = None
) -> CutPasses:
    """Validate ``problem`` and put a copy on ``device``, by default the ``device`` option's."""
    return open_checked_cuts(check_cuts(problem), device, cancel)


def open_checked_cuts(
    problem: CheckedCuts, device: str | None, cancel: CancelToken | None = None
) -> CutPasses:
    return CutPasses(_TASK.open(problem, device, cancel=cancel))

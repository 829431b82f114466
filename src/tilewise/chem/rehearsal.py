"""A GPU's kernels for (T), compiled beside those of CCSD and not after them.

For a small molecule, compiling them takes several times as long as running them. The compiler frees
the GIL, so one slice and one set of residuals, both thrown away, can wait for it together.
"""

from concurrent.futures import ThreadPoolExecutor

import tilewise as tw
from tilewise.chem.amplitudes import Amplitudes, Method
from tilewise.chem.host import memory_of
from tilewise.chem.integrals import Integrals
from tilewise.chem.problem import Problem
from tilewise.chem.triples import Triples

# The largest share of the card that a run may need, since both stages then hold memory at once.
_SMALL = 1 / 8


def pays(device: str, needed: int) -> bool:
    """Ranks cannot rehearse, as they must all send their messages in one order."""
    if tw.compute.get_backend(device).on_host or tw.world().size > 1:
        return False
    return needed <= _SMALL * (memory_of(device) or 0)


def rehearse(problem: Problem, method: Method, g: Integrals, t: Amplitudes) -> None:
    triples, options = Triples(problem, g, t), tw.get_options()
    del triples.slices[1:]

    def one_slice() -> None:
        with tw.options(**options):
            list(triples.parts(0))

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(one_slice)
        method.residuals(g, t, tw.Array)
    job.result()

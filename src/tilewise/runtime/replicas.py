"""Tensors that every rank holds whole, which must be the same on all before spread work reads them.

A tensor keeps its checksum until it is written. Memory that another library can write is read anew
for each check.
"""

from typing import TYPE_CHECKING

from tilewise.comm.alike import Pieces, checksum, first_ranks
from tilewise.runtime.tensor import Tensor, held_boxes
from tilewise.structure.layout import packed_layout

if TYPE_CHECKING:
    from tilewise.comm.communicator import Communicator

ADVICE = (
    "Give all ranks the same values, as with a seed or comm.bcast; to work with different ones, "
    "use local=True where a constructor has it, or tw.options(comm=None)"
)


def require_alike(comm: "Communicator", tensor: Tensor, what: str) -> None:
    """Collective. Refuses a replicated tensor that differs among ranks by more than rounding."""
    base = tensor.base or tensor
    if base.checksums is None or base.shared:
        base.checksums = {}
    known, key = base.checksums, (tensor.layout, tensor.buffer.address)
    with comm.together(f"comparing {what}") as ballot:
        if key not in known:
            known[key] = checksum(_pieces(tensor))
        ballot.version = known[key]
    if not ballot.alike:
        with comm.together(f"comparing {what}"):
            pieces = _pieces(tensor)
        # With the first rank's checksum, the comparison is not made again until the next write.
        first_ranks(comm, pieces, what, ADVICE)
        known[key] = comm.gather(known[key], f"comparing {what}")[0]


def _pieces(tensor: Tensor) -> Pieces:
    layout, backend = tensor.layout, tensor.backend
    if layout is not packed_layout(layout):
        return [values for _, values in held_boxes(tensor)]
    used = tensor.buffer.part(0, layout.elements * tensor.dtype.itemsize)
    return [(used.memory if backend.on_host else backend.download(used)).view(tensor.dtype)]

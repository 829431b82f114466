"""What an array holds after a statement that wrote to it in place was stopped half-way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from tilewise.errors import InvalidError
from tilewise.ir.draft import Draft
from tilewise.ir.program import Program
from tilewise.ir.request import Packing, Request, Structure
from tilewise.runtime.tensor import Tensor, tensor_of
from tilewise.storage.base import Storage
from tilewise.structure.axis import Tiling
from tilewise.structure.layout import Layout
from tilewise.structure.views import Selected, View
from tilewise.tensors import convert


def _refuse() -> NoReturn:
    raise InvalidError(
        "this array is half written, since a statement that wrote to it was interrupted or failed; "
        "assign all of it anew"
    )


@dataclass(frozen=True, eq=False)
class _Unreadable(Packing):
    layout: Layout
    former: Structure

    precedence = 100

    @property
    def tiling(self) -> Tiling:
        return self.former.tiling

    @property
    def sparse(self) -> bool:
        return self.former.sparse

    @property
    def inner_rank(self) -> int | None:
        return self.former.inner_rank if isinstance(self.former, Packing) else None

    def lower(self, request: Request) -> Program:
        if any(isinstance(spec.structure, _Unreadable) for spec in request.operands):
            _refuse()
        draft, statement = Draft(request), request.statement
        former = draft.act("unwrap", lambda torn: torn.former, draft.target_place)
        gain = float(request.screened)
        result = draft.update(statement.value, statement.free, former, gain, outer=statement.outer)
        return draft.program(draft.act("write back", _written_back, result, former))


def _written_back(result: Storage | Tensor, former: Storage | Tensor) -> Storage | Tensor:
    if result is not former and isinstance(result, Tensor) and tensor_of(former).shared:
        return convert.write(tensor_of(former), result)
    return result


class Torn(Storage):
    kind = "half-written"

    def __init__(self, former: Storage | Tensor) -> None:
        tensor, self.former = tensor_of(former), former
        super().__init__(_Unreadable(tensor.layout, former.structure), tensor)

    def expanded(self) -> Tensor:
        _refuse()

    def copied(self, copy: Callable[[Tensor], Tensor]) -> Tensor:
        _refuse()

    def saved(self) -> NoReturn:
        _refuse()

    def keeps(self, view: View) -> bool:
        return view == Selected(tuple(map(range, self.structure.shape)))

    def viewed(self, view: View) -> Storage:
        return self if self.keeps(view) else _refuse()

    def replaced(self, view: View, part: Storage | Tensor) -> Storage | Tensor:
        return part

"""The one route from a statement and its values to a result: look up a runner, and run it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, TypeAlias, overload

from tilewise.compute.backend import Backend, share_bytes
from tilewise.compute.scope import Options, current
from tilewise.compute.selection import get_backend
from tilewise.dtypes import DType, WeakType, as_dtype, python_numbers
from tilewise.errors import InvalidError, within_limits
from tilewise.ir.functions import Nominal
from tilewise.ir.nodes import Input, Symmetrised
from tilewise.ir.printer import statement_text
from tilewise.ir.program import Lowered
from tilewise.ir.request import APART, OVERLAPS, SAME, Packing, Request, Spec, Structure
from tilewise.ir.statement import Statement
from tilewise.notation.einsum import einsum_form, split_arguments
from tilewise.notation.extents import Arrays
from tilewise.notation.form import Form, Names
from tilewise.notation.pointer import formula
from tilewise.notation.types import typed_statement
from tilewise.passes import symmetrisers
from tilewise.passes.legs import check_legs
from tilewise.passes.terms import term_of_form
from tilewise.runtime.graded import evaluate_graded, run_term
from tilewise.runtime.networks import AlongPath, is_network
from tilewise.runtime.one_rank import OnOneRank
from tilewise.runtime.programs import ProgramRunner
from tilewise.runtime.quick import quick_runner
from tilewise.runtime.ranks import OnRanks
from tilewise.runtime.rehearsal import Rehearsed
from tilewise.runtime.runner import Outcome, Runner
from tilewise.runtime.spaces import InSpace
from tilewise.runtime.tensor import Packed, Tensor, Value
from tilewise.runtime.wording import caller
from tilewise.structure.cache import Cache
from tilewise.structure.layout import Layout

# A form, the subscripts of an einsum, or a statement that has its types already.
Source: TypeAlias = Form | str | Statement

_VALUES, _nbytes = (Tensor, Packed), attrgetter("nbytes")
_WEAK = {weak.value: weak for weak in WeakType}

runners: Cache[Runner] = Cache(least_bytes=48 << 20, most_bytes=1 << 30, spared=128)


@overload
def evaluate(
    source: Source,
    left: Names,
    operands: Sequence[Tensor],
    scalars: Sequence[Any] = (),
    target: Tensor | Layout | None = None,
    dtype: DType | None = None,
    screened: bool = False,
    placed: bool = False,
) -> tuple[Tensor, float]: ...
@overload
def evaluate(
    source: Source,
    left: Names,
    operands: Sequence[Value],
    scalars: Sequence[Any] = (),
    target: Value | Structure | None = None,
    dtype: DType | None = None,
    screened: bool = False,
    placed: bool = False,
) -> Outcome: ...


def evaluate(
    source: Source,
    left: Names,
    operands: Sequence[Value],
    scalars: Sequence[Any] = (),
    target: Value | Structure | None = None,
    dtype: DType | None = None,
    screened: bool = False,
    placed: bool = False,
) -> Outcome:
    """``target[left] = source``. Only a ``screened`` statement heeds the threshold.

    A layout as target asks for a new tensor of that tiling, sparse or dense as it is. A statement
    is ``placed`` once its execution space has been heeded.
    """
    options = current()
    trace, recorder = options.trace, options.recorder
    if recorder is not None and trace is None and not recorder.has_statement():
        with recorder.statement(_text(source, left, operands), caller()):
            return evaluate(source, left, operands, scalars, target, dtype, screened, placed)
    for operand in operands:
        if operand.structure.is_graded and options.graded and _is_users(source, screened):
            return _graded(source, left, operands, scalars, target, dtype, screened, options)
    if options.tape is not None:
        return options.tape.evaluate(source, left, operands, scalars, target, dtype, screened)  # type: ignore[no-any-return]
    if trace is not None:
        return trace.evaluate(source, left, operands, scalars, target, dtype, screened), 0.0
    screened = screened and options.threshold > 0
    # All but the structures, which are what keeps changing. The target's is the last.
    facts: list[Any] = [source, left, dtype, screened, placed]
    structures: list[Any] = []
    existing, memories = None, {}  # type: ignore[var-annotated]
    if isinstance(target, _VALUES):
        existing, target = target, target.structure
        facts += (existing.dtype, existing.backend, existing.spread is None)
    for operand in operands:
        buffer, spread = operand.buffer, operand.spread
        memory = memories.setdefault(spread or (buffer.nbytes and buffer.address), len(memories))
        facts += (operand.dtype, operand.backend, ~memory if spread else memory)
        structures.append(operand.structure)
        if existing is not None:
            facts.append(_alias(operand, existing))
    structures.append(target)
    numbers = scalars
    if scalars and type(source) is not Statement:
        facts += map(type, scalars)
        numbers = python_numbers(scalars)
    if (runner := runners.get(key := (options.planning, *facts, *structures))) is None:
        given = _Given(source, left, operands, scalars, existing, dtype, options, memories)
        if not (screened or options.kernels) and (placed or options.execution_space is None):
            runner = quick_runner(facts, structures, given)
        if runner is None:
            backend = given.backend()
            with within_limits("planning this statement"):
                request = given.request(given.specs(), target)
                if type(source) is not Statement:
                    check_legs(request)
                if screened:
                    request = _with_exact_target(request._replace(screened=True))
                is_spread = existing is not None and existing.spread is not None
                runner = _runner(request, backend, options, placed, is_spread)
        runners.put(key, runner, runner.nbytes + sum(map(_nbytes, {*structures[:-1]})))
    if options.transcript is not None:
        return options.transcript.run(runner, existing, operands, numbers, options)  # type: ignore[no-any-return]
    return runner.run(existing, operands, numbers, options)


@dataclass(slots=True)
class _Given:
    """The arguments of a statement that has no runner yet. What follows from them is worked out
    only if it is asked for, since a small statement of a known kind needs none of it."""

    source: Source
    left: Names
    operands: Sequence[Value]
    scalars: Sequence[Any]
    target: Value | None
    dtype: DType | None
    options: Options
    memories: dict[object, int]

    def backend(self) -> Backend:
        return common_backend(self.operands, self.target, self.options)

    def specs(self) -> tuple[Spec, ...]:
        specs = []
        for x in self.operands:
            memory = self.memories[x.spread or (x.buffer.nbytes and x.buffer.address)]
            alias = APART if self.target is None else _alias(x, self.target)
            specs.append(Spec(x.structure, x.dtype, alias, memory, x.spread is not None))
        return tuple(specs)

    def request(self, specs: tuple[Spec, ...], like: Structure | None) -> Request:
        types = () if type(self.source) is Statement else _types(self.scalars)
        dtype = self.dtype if self.target is None else self.target.dtype
        return _request(self.source, self.left, types, dtype, self.target is not None, specs, like)


def _is_users(source: Source, screened: bool) -> bool:
    """Whether it is written as users mean it, and is not a copy or a step of the library's own."""
    if type(source) is Form and source.kind == "reduce":
        return True
    return screened and type(source) is not Statement


def _graded(
    source: Any,
    left: Names,
    operands: Sequence[Value],
    scalars: Sequence[Any],
    target: Any,
    dtype: DType | None,
    screened: bool,
    options: Options,
) -> Outcome:
    if len(operands) <= 2 and (dtype is None or dtype == operands[0].dtype):
        term = term_of_form(*_form(source, left, [x.structure for x in operands]))
        if term and (outcome := run_term(term, operands, target, options)):
            return outcome
    exists = isinstance(target, Tensor | Packed)
    like, dtype = (target.structure, target.dtype) if exists else (target, dtype)
    types = _types(scalars if options.trace is None else options.trace.examples(scalars))
    specs = tuple([Spec(x.structure, x.dtype) for x in operands])

    def typed(form: Form | None) -> Request:
        common_backend(operands, target if exists else None, options)
        return _request(form or source, left, types, dtype, exists, specs, like)

    key = (source, left, types, dtype, exists, like, specs)
    form = source if type(source) is Form else None
    numbers = python_numbers(scalars)
    return evaluate_graded(key, form, typed, operands, numbers, target, screened, evaluate)


def _alias(operand: Value, target: Value) -> int:
    if operand.spread is not target.spread:
        return APART
    own, other = operand.buffer, target.buffer
    # Addresses would tell ranks that hold nothing another story.
    is_alone = target.spread is None
    if is_alone and not share_bytes(own, other):
        return APART
    same = operand.structure is target.structure and operand.dtype == target.dtype
    return SAME if same and (not is_alone or own.address == other.address) else OVERLAPS


def common_backend(operands: Sequence[Value], target: Value | None, options: Options) -> Backend:
    first = target or (operands[0] if operands else None)
    backend = get_backend(options.device) if first is None else first.backend
    for number, operand in enumerate(operands, 1):
        if operand.backend is not backend:
            raise InvalidError(
                f"operand {number} is on {operand.backend.device}, but "
                f"{'the target' if target else 'operand 1'} is on {backend.device}; "
                "move one of them with to_device"
            )
    return backend


def _types(scalars: Sequence[Any]) -> tuple[Nominal, ...]:
    return tuple([_WEAK.get(type(s)) or as_dtype(s.dtype) for s in scalars])


def typed_request(
    source: Source,
    left: Names,
    operands: tuple[Spec, ...],
    scalars: Sequence[Any],
    target: Value | Structure | None,
    dtype: DType | None,
) -> Request:
    """What :func:`evaluate` would plan for these arguments."""
    types = () if isinstance(source, Statement) else _types(scalars)
    if isinstance(target, Tensor | Packed):
        request = _request(source, left, types, target.dtype, True, operands, target.structure)
    else:
        request = _request(source, left, types, dtype, False, operands, target)
    if not isinstance(source, Statement):
        check_legs(request)
    return request


def _request(
    source: Source,
    left: Names,
    types: tuple[Nominal, ...],
    dtype: DType | None,
    exists: bool,
    operands: tuple[Spec, ...],
    target: Any,
) -> Request:
    if not isinstance(source, Statement):
        structures = [spec.structure for spec in operands]
        form, left = _form(source, left, structures)
        has_shape = exists or isinstance(target, Layout)
        arrays = Arrays(form, left, structures, target if has_shape else None)
        arrays.check_ranks()
        source = typed_statement(form, left, tuple([x.dtype for x in operands]), types, dtype)
        arrays.check_extents(source)
    return Request(source, operands, target, exists, False, current().memory_limit)


def _form(source: Form | str, left: Names, operands: Sequence[Structure]) -> tuple[Form, Names]:
    if isinstance(source, str):
        return einsum_form(split_arguments([source])[0], tuple([x.shape for x in operands]))
    return source, left


def _with_exact_target(request: Request) -> Request:
    """The target's own values are never screened, whatever storage they are lowered to."""
    statement = request.statement

    def marked(leaf: Input) -> Input:
        is_own = request.operands[leaf.slot].alias == SAME and leaf.labels == statement.free
        return replace(leaf, is_exact=True) if is_own else leaf

    return request._replace(statement=replace(statement, value=statement.value.with_inputs(marked)))


def lowered(request: Request) -> Lowered | None:
    """None if the planner takes the statement as it is."""
    structures = (request.target, *(spec.structure for spec in request.operands))
    packings = [structure for structure in structures if isinstance(structure, Packing)]
    first = max(packings, key=lambda packing: packing.precedence, default=None)
    if (first is None or first.precedence < symmetrisers.PRECEDENCE) and any(
        isinstance(node, Symmetrised) for node in request.statement.value.walk()
    ):
        return symmetrisers.lower_symmetrisers(request)
    return None if first is None else first.lower(request)


def _runner(
    request: Request, backend: Backend, options: Options, placed: bool, has_spread_target: bool
) -> Runner:
    if is_network(request):
        return AlongPath(request, backend, evaluate)
    if (program := lowered(request)) is not None:
        return ProgramRunner(program, backend, evaluate)
    is_spread = has_spread_target or any(spec.is_spread for spec in request.operands)
    if options.rehearsal is not None:
        return Rehearsed(request, backend, is_spread, evaluate)
    if options.execution_space is not None and not placed:
        return InSpace(request, backend, evaluate)
    return OnRanks(request, backend) if is_spread else OnOneRank(request, backend, options)


def _text(source: Source, left: Names, operands: Sequence[Value]) -> str:
    if isinstance(source, Statement):
        return statement_text(source)
    return formula(*_form(source, left, [operand.structure for operand in operands]))

"""Random statements, reductions and NumPy operations on arrays of mixed kinds, against NumPy.

After each step every array must equal its model. That finds wrong values, lost writes, results that
alias operands, stale views, and refusals that leave a mark.
"""

import itertools
import operator
import re
from collections import namedtuple
from functools import partial, reduce
from math import prod

import numpy as np

import tilewise as tw
from support.mixed_arrays import Held, Maker, check_claims
from tilewise.passes.legs import DROPPING_A_RULE

# The value's axes are the names that were asked for. The type is the one that NumPy gives, step by
# step, and the value has it too, except that a statement computes float16 in float32.
# A product's brackets settle its type, and all its factors are converted to that before any is
# multiplied: ``in_type`` gives the value of a product or a trace that is part of a longer product.
Term = namedtuple("Term", "expression value dtype text bare in_type", defaults=[False, None])


def conj(x):
    return x.conj()  # NumPy's method keeps booleans, where its function gives int8


FUNCTIONS = (np.sin, np.cos, np.abs, conj, np.negative, np.square, np.real)
REDUCTIONS = {
    "sum": np.sum,
    "norm": lambda x: np.linalg.norm(x.astype(complex).ravel()),
    "abs_max": lambda x: abs(x.astype(object)).max(),  # the magnitude of int8(-128) is 128
    "abs_min": lambda x: abs(x.astype(object)).min(),
    "max": np.max,
    "min": np.min,
}
# With `a` and `b` of one shape, `n` an axis, and `key` and `rows` indices.
# Where the two differ, NumPy's code stands before an arrow and ours after it.
COPIES = """
a + b; a - b; a * b; a / (1 + abs(b)); -a; +a; a * 2; a + 1; 1 - a; a + a; a * a; a - a
a == b; a != 0; abs(a) > 1; np.where(abs(a) > 1, a, b); np.maximum(abs(a), abs(b)); np.exp(a / 64)
np.sin(a); np.isnan(a); a.conj(); a.copy(); a.astype(complex); a.astype(bool); a * 0; a + b[:1]
a.sum(); a.sum(n); a.sum(n, keepdims=True); a.mean(n); a.var(n); abs(a).max(n); abs(a).argmax(n)
np.sign(abs(a)).prod(n); a.any(n); a.all(n); a.cumsum(n); np.count_nonzero(a); np.diff(a, axis=n)
a @ b.mT; a.mT @ a; np.tensordot(a, b, (n, n)); np.vdot(a, b); np.linalg.norm(a); a - a.mT; a * a.T
np.trace(a); np.triu(a); np.tril(a, -1); a.flatten(); np.kron(a[:2], b[:1]); a.diagonal().copy()
np.concatenate([a, b], n); np.stack([a, b], n); np.take(a, rows, 0); a[rows]; a[key].copy()
a.reshape(-1).copy(); np.flip(a, n).copy(); np.zeros_like(a); np.ones_like(a); a[abs(b) > 1]
np.einsum('i...,i...->...', a, b); np.clip(a.real, -1, 2)
np.einsum('ii...->i...', a[: a.shape[1], : len(a)]).copy()
np.broadcast_to(a, (2, *a.shape)).copy(); a[None, ..., 0] * b[..., -1]; np.array_equal(a, b)
a -> a.retile(2); a -> a.truncate(); a -> tw.asarray(a, sparse=False); a -> tw.sparse.asarray(a)
a -> tw.split_axis(tw.fuse_axes(a, range(a.ndim)), 0, a.axes); a -> a.redistribute("cyclic")
np.power(a, 2) -> a ** 2
a + b -> tw.foreach(np.add, a, b); a - b -> tw.map_indexed(lambda at, x, y: x - y, a, b)
"""
WRITES = """
a += b; a -= b; a *= b; a *= 2; a += 1; a *= 0; a += a; a -= a.T; a /= 2; a[...] = b; a[...] = 0
a[key] = 3; a[key] = 0; a[key] = b[key]; a[key] += b[key]; a[key] *= 2; a[rows] = 2; a[...] = a.T
a[rows] = b[rows]; a[abs(b) > 1] = 0; a[abs(a) > 1] = 5; a[1:] = a[:-1]; a[::-1] = a; a.fill(1)
np.add(a, b, out=a); np.multiply(b, 2, out=a, where=abs(b) > 1); a[0] = a[-1]; a @= a
a[key] = a[key]; a += b -> tw.foreach_inplace(np.add, a, b); a[::-1] = b -> np.flip(a, 0)[...] = b
"""
# What the manual says is refused, beyond what a step can foresee.
REFUSALS = ("ambiguous", "memory_limit", "spread")
NUMPY_REFUSES = (ValueError, IndexError, TypeError, OverflowError)


def listed(text):
    return [part.strip() for part in text.strip().replace("\n", ";").split(";")]


def is_single(dtype):
    return dtype in (np.float16, np.float32, np.complex64)


def arithmetic_type(dtype):
    return np.dtype("f4") if dtype == np.float16 else dtype


def type_of_sums(*types):
    """What `sum`, `dot` and `inner` multiply and add in."""
    return arithmetic_type(np.zeros(1, np.result_type(*types)).sum().dtype)


def applied(function, terms, text, ours=None):
    """The term that ``function`` makes of others, or None where NumPy refuses their types."""
    try:
        dtype = function(*(term.value.astype(term.dtype) for term in terms)).dtype
    except (TypeError, OverflowError):
        return None
    value = function(*(t.value.astype("f4") if dtype == np.float16 else t.value for t in terms))
    expression = (ours or function)(*(term.expression for term in terms))
    return Term(expression, np.asarray(value), dtype, text)


def multiplied(function, factors, text, ours=None):
    """As ``applied``, for a function that is a product of these factors and of others."""

    def in_type(dtype):
        values = [t.in_type(dtype) if t.in_type else t.value.astype(dtype) for t in factors]
        if dtype == np.float32:  # a sum that cancels would leave the model's own rounding errors
            values = [value.astype("f8") for value in values]
            return np.asarray(function(*values)).astype(dtype)
        return np.asarray(function(*values))

    term = applied(function, factors, text, ours)
    return term and term._replace(value=in_type(arithmetic_type(term.dtype)), in_type=in_type)


def as_term(array, values, text):
    return Term(array[text], values.astype(arithmetic_type(values.dtype)), values.dtype, text)


def largest(values):
    return abs(values[np.isfinite(values)].astype(complex)).max(initial=0)


def aligned(value, own, names):
    """With an axis for each of ``names``, of extent 1 where it has none."""
    value = np.transpose(value, [own.index(name) for name in names if name in own])
    return value[(*(slice(None) if name in own else None for name in names), ...)]


class Scene(Maker):
    def run(self, steps):
        self.log = []
        kinds = [self.statement] * 5 + [self.reduction] * 4
        kinds += [self.view, self.copy, self.copy, self.write, self.full_contraction]
        try:
            for _ in range(steps):
                self.extent, self.scale, self.single, self.half_rounding = {}, 1.0, False, 1e-3
                self.with_rules = 0
                with np.errstate(all="ignore"):
                    step = self.rng.choice(kinds)
                    step()
                    if step != self.reduction:
                        self.check_all()
                roots = [held for held in self.pool if held.parent is None][-5:]
                self.pool = [held for held in self.pool if held.root in roots]
        except Exception as error:
            error.add_note("\n".join(self.log))
            raise

    def check_all(self):
        for held in self.pool:
            values = held.array.to_numpy()
            assert values.dtype == held.model.dtype, held.story
            assert np.array_equal(values, held.model, equal_nan=True), f"{held.story} changed"
            assert held.lent is None or np.array_equal(held.lent, values, equal_nan=True)
            check_claims(held.array, values)

    def usable(self):
        def is_tame(x):
            exact = self.largest > 60 and x.dtype.kind in "iu"
            return exact or not (abs(x[np.isfinite(x)]) > self.largest).any()

        return [held for held in self.pool if is_tame(held.model) and held.model.ndim < 5]

    def pick(self, shape=None):
        found = [h for h in self.usable() if shape is None or h.model.shape == tuple(shape)]
        if found and self.chance(0.65):
            held = self.rng.choice(found)
        else:
            rank = self.rng.choice([1, 2, 2, 2, 2, 3, 3, 4])
            held = self.new(self.rng.choices(self.extents, k=rank) if shape is None else shape)
        self.single |= is_single(held.model.dtype)
        self.with_rules += held.array.rule is not None
        return held

    def name(self, extent=None):
        name = "ijklmnpqrstuvwxyzabcdefgh"[len(self.extent)]
        self.extent[name] = self.rng.choice(self.extents) if extent is None else extent
        return name

    def shuffled(self, names):
        return self.rng.sample(list(names), len(names))

    def term(self, names, depth):
        """An expression that has all of these names free, given that they are used outside it."""
        makers = [self.product] * 4 + [self.sum] * 3 + [self.symmetrised, self.scaled, self.along]
        makers += [] if self.wild else [self.function, self.quotient]
        maker = self.rng.choice([*makers, self.masked]) if depth else self.operand
        term = maker(names, depth - 1) or self.operand(names)
        self.scale = max(self.scale, largest(term.value))
        self.single |= is_single(term.dtype)
        return term

    def operand(self, names, _=0):
        own = list(names)
        if len(own) < 3 and self.chance(0.1):
            own += [self.rng.choice(own)] if own and self.chance(0.5) else [self.name()] * 2
        own = self.shuffled(own) if self.chance(0.6) else own
        held, text = self.pick([self.extent[name] for name in own]), ",".join(own)
        term = as_term(held.array, held.model, text)
        trace = partial(np.einsum, f"{''.join(own)}->{''.join(names)}")
        term = multiplied(trace, [term], f"{held.story}[{text}]", lambda expression: expression)
        return term._replace(bare=len(own) == len(names))

    def part(self, names, depth):
        return self.term(names, self.rng.randint(0, depth))

    def product(self, names, depth):
        places = {name: self.rng.choice([1, 1, 2, 2, 3]) for name in names}
        sides = [[name for name in names if places[name] & side] for side in (1, 2)]
        room = 4 - max(map(len, sides))
        summed = [self.name() for _ in range(min(room, self.rng.choice([0, 1, 1, 2, 2])))]
        one, other = (self.part(side + summed, depth) for side in sides)
        inputs = ",".join("".join(side + summed) for side in sides)
        contract = partial(np.einsum, f"{inputs}->{''.join(names)}")
        return multiplied(contract, [one, other], f"({one.text} * {other.text})", operator.mul)

    def sum(self, names, depth):
        fewer = names[1:] if self.chance(0.15) else names
        one, other = self.part(names, depth), self.part(fewer, depth)
        sign, add = self.rng.choice([("+", operator.add), ("-", operator.sub)])
        other = other._replace(value=aligned(other.value, fewer, names))
        return applied(add, [one, other], f"({one.text} {sign} {other.text})")

    def scaled(self, names, depth):
        one, number = self.part(names, depth), self.rng.choice([2, -1, 0.5, 0])
        if self.chance(0.25):
            return applied(lambda x: x + number, [one], f"({one.text} + {number})")
        return multiplied(lambda x: number * x, [one], f"({number} * {one.text})")

    def function(self, names, depth):
        one, function = self.part(names, depth), self.rng.choice(FUNCTIONS)
        if (one.dtype.kind == "c" or self.scale > 3600) and function in (np.sin, np.cos):
            function = conj  # these would magnify the rounding of their argument
        return applied(function, [one], f"{function.__name__}({one.text})")

    def quotient(self, names, depth):
        one, other = self.part(names, depth), self.operand(names)
        divisor = applied(lambda x: 1 + abs(x), [other], f"(1+|{other.text}|)")
        if divisor.value.all():
            return multiplied(operator.truediv, [one, divisor], f"{one.text}/{divisor.text}")

    def along(self, names, depth):
        if len(names) < 4:
            name = self.name()
            one = self.part([*names, name], depth)
            ordered = one.value.dtype.kind != "c" and self.extent[name] and not self.wild
            how = self.rng.choice(["sum", "max", "min"]) if ordered else "sum"
            theirs, ours = operator.methodcaller(how, -1), operator.methodcaller(how, name)
            return applied(theirs, [one], f"{one.text}.{how}({name})", ours)

    def masked(self, names, depth):
        if names:
            own = self.shuffled(names)[: self.rng.randint(1, len(names))]
            one, text = self.part(names, depth), ",".join(own)
            mask, stored = self.pick([self.extent[name] for name in own]), tw.Array()
            with tw.options(comm=None):
                ones = tw.ones(mask.model.shape, device=self.device)
            stored[text] = ones[text].mask(mask.array[text])
            kept = stored.to_numpy() != 0
            assert kept[mask.model != 0].all()
            value = np.where(aligned(kept, own, names), one.value, False)
            expression = one.expression.mask(mask.array[text])
            return Term(expression, value, one.dtype, f"{one.text}.mask({mask.story}[{text}])")

    def symmetrised(self, names, depth):
        pairs = [
            p for p in itertools.combinations(names, 2) if len({*map(self.extent.get, p)}) == 1
        ]
        if pairs:
            one, pair = self.part(names, depth), self.rng.choice(pairs)
            how, join = self.rng.choice([("symmetrize", np.add), ("antisymmetrize", np.subtract)])
            axes, text = [names.index(name) for name in pair], f"{one.text}.{how}{pair}"
            ours = operator.methodcaller(how, ",".join(pair))
            return applied(lambda x: join(x, x.swapaxes(*axes)), [one], text, ours)

    def settings(self):
        if self.chance(0.15):
            return {"memory_limit": self.rng.choice([1500, 6000, 20000])}
        return {"threshold": self.rng.choice([1e-9, 3, 20])} if self.chance(0.15) else {}

    def statement(self):
        target = self.pick() if self.chance(0.65) else None
        shape = target.model.shape if target else [None] * self.rng.choice([0, 1, 2, 2, 2, 3, 4])
        names = [self.name(extent) for extent in shape]
        right, left = self.term(names, self.rng.choice([0, 1, 1, 2, 2, 3])), ",".join(names)
        how = self.rng.choice(["=", "=", "+=", "+=", "-=", "*="]) if target else "="
        array, settings = target.array if target else tw.Array(), self.settings()
        self.log.append(f"{target and target.story}[{left}] {how} {right.text} {settings}")
        update = {"+=": operator.add, "-=": operator.sub, "*=": operator.mul}.get(how)
        result = right
        if update and not (
            result := (multiplied if how == "*=" else applied)(
                update, [as_term(array, target.model, left), right], ""
            )
        ):
            return
        expected = result.value.astype(result.dtype)

        def act():
            with tw.options(**settings):
                array[left] = update(array[left], right.expression) if update else right.expression

        if target:
            self.change(target, act, result.value)
        elif self.attempt(act):
            self.keep(array, expected, array.screening_error)

    def reduction(self):
        names = [self.name() for _ in range(self.rng.choice([1, 1, 2, 2, 2, 3, 4]))]
        one, settings = self.term(names, self.rng.choice([0, 1, 1, 1, 2])), self.settings()
        settings.pop("threshold", None)
        ordered = one.value.size and one.value.dtype.kind != "c" and not self.wild
        how = self.rng.choice(["dot", "inner", *list(REDUCTIONS)[: None if ordered else 2]])
        terms = [one, self.operand(names)] if how in ("dot", "inner") else [one]
        self.log.append(f"{how}({', '.join(term.text for term in terms)}) {settings}")
        # Arrays with no repeated name need no `keep`, and take paths of their own without it.
        free = ",".join(names)
        kept = [t.expression if t.bare else t.expression.keep(free) for t in terms]
        if len(terms) == 1:
            expected = REDUCTIONS[how](one.value)
        else:
            wide = type_of_sums(*(term.dtype for term in terms))
            x, y = (term.value.astype(wide) for term in terms)
            expected = np.sum((x.conj() if how == "inner" else x) * y)
        self.scale *= 10

        def act():
            with tw.options(**settings):
                self.compare(np.asarray(getattr(kept[0], how)(*kept[1:])), np.asarray(expected))

        self.attempt(act)

    def full_contraction(self):
        """`sum` of a product with no free name, which it widens before anything is multiplied."""
        names = [self.name() for _ in range(self.rng.choice([1, 2, 2, 3]))]
        places, count = self.shuffled(names * 2), self.rng.choice([1, 2, 2, 3])
        owns = [own for n in range(count) if 0 < len(own := places[n::count]) < 5]
        if not owns:
            return
        held = [self.pick([self.extent[name] for name in own]) for own in owns]
        number, settings = self.rng.choice([True, 2]), self.settings()
        settings.pop("threshold", None)
        factors = [one.array[",".join(own)] for one, own in zip(held, owns, strict=True)]
        subscripts = ",".join(map("".join, owns))
        self.log.append(f"sum({number} * {subscripts} of {[h.story for h in held]}) {settings}")
        first = (number * held[0].model).dtype
        wide = type_of_sums(first, *(one.model.dtype for one in held[1:]))
        models = [one.model.astype(wide) for one in held]
        expected = np.asarray(number * np.einsum(f"{subscripts}->", *models))
        self.scale = 10 * prod(map(largest, models))

        def act():
            product = reduce(operator.mul, factors if number is True else [number, *factors])
            with tw.options(**settings):
                self.compare(np.asarray(product.sum()), expected)

        self.attempt(act)

    def view(self):
        held = self.pick()
        array, model = held.array, held.model
        if self.chance(0.3):
            order = self.shuffled(range(model.ndim))
            new = held.viewed(array.transpose(order), model.transpose(order), f".transpose{order}")
        elif self.chance(0.4):
            spans = [sorted(self.rng.choices(range(len(s) + 1), k=2)) for s in array.tiles]
            tiles = tuple(slice(*span) for span in spans)
            key = [
                slice(sum(s[: t.start]), sum(s[: t.stop]))
                for s, t in zip(array.tiles, tiles, strict=True)
            ]
            new = held.viewed(array.blocks[tiles], model[(*key, ...)], f".blocks{tiles}")
        else:
            key = (*self.key(model.shape), None) if model.ndim < 2 else self.key(model.shape)
            key = key if model[key].ndim else (slice(None),)
            new = held.viewed(array[key], model[key], f"[{key}]")
        self.log.append(new.story)
        self.pool += [] if new in self.pool else [new]

    def key(self, shape):
        parts = [np.s_[:], np.s_[1:], np.s_[:-1], np.s_[::2], np.s_[::-1], np.s_[1:3], 0, -1]
        return tuple(self.rng.choice(parts[: None if extent else -2]) for extent in shape)

    def numpy_step(self, steps):
        """The step's text, its first array, and its variables for NumPy and for tilewise."""
        a = self.pick()
        b, text = self.pick(a.model.shape), self.rng.choice(listed(steps))
        shape = a.model.shape
        self.half_rounding = 1e-2  # NumPy rounds float16 after each operation
        rows = self.rng.choices(range(shape[0]), k=3) if shape and shape[0] else []
        rest = {"n": self.rng.randrange(len(shape) or 1), "key": self.key(shape), "rows": rows}
        self.with_rules += "a @= a" in text and a.array.rule is not None  # it meets its own legs
        self.log.append(f"{text} with a={a.story} b={b.story} {rest}")
        self.scale = max(3600, largest(a.model) * largest(b.model), largest(a.model) ** 2)
        models, arrays = {"a": a.model, "b": b.model}, {"a": a.array, "b": b.array}
        return text, a, {"np": np, **rest, **models}, {"np": np, "tw": tw, **rest, **arrays}

    def copy(self):
        text, _, models, arrays = self.numpy_step(COPIES)
        try:
            expected = np.array(eval(text.split(" -> ")[0], models))
        except NUMPY_REFUSES:
            return
        if not models["a"].ndim and re.search(r"\bn\b|->|take", text):
            return  # these need an axis, though NumPy lets axis 0 of a number pass

        def act():
            result = eval(text.split(" -> ")[-1], arrays)
            if isinstance(result, tw.Array):
                self.keep(result, expected)
                # Copies of a generated array and of a declared one are of the same kind.
                self.pool[-1].read_only = "generated" in repr(result)
                self.pool[-1].declared = True
            else:
                assert result == expected

        self.attempt(act)

    def write(self):
        text, target, models, arrays = self.numpy_step(WRITES)
        models["a"] = expected = target.model.copy()
        # NumPy assigns with any cast, and we with those of one kind.
        given = models["b"] if "= b" in text else 0 if re.search(r"= \d|fill", text) else expected
        needs = np.result_type(expected, given)
        try:
            exec(text.split(" -> ")[0], models)
        except NUMPY_REFUSES:
            return

        def act():
            exec(text.split(" -> ")[-1], arrays)
            if arrays["a"] is not target.array:  # as with NumPy's scalars, += made a new one
                assert not target.model.ndim
                self.compare(target.array.to_numpy(), target.model)
                target.array, target.model = arrays["a"], target.model.copy()

        self.change(target, act, expected.astype(needs), [])

    def attempt(self, act, *reasons):
        # Arrays are picked by their extents alone, so two with rules may have legs that do not fit.
        reasons += (DROPPING_A_RULE,) if self.with_rules > 1 else ()
        try:
            act()
        except tw.Error as error:
            if not any(reason in str(error) for reason in (*REFUSALS, *reasons)):
                raise
            self.log.append(f"  refused: {error}")
            return False
        return True

    def change(self, target, act, expected, reasons=()):
        """A write either happens, or is refused for a reason that holds."""
        root, reasons = target.root, list(reasons)
        if not np.can_cast(expected.dtype, target.model.dtype, "same_kind"):
            reasons.append("same_kind")
        if target.read_only:
            reasons += ["read-only", "cannot be assigned"]
        if root.declared and (root.array.symmetric or root.array.antisymmetric):
            reasons.append("symmetric in axes")
        if self.attempt(act, *reasons):
            values = target.array.to_numpy()
            self.compare(values, expected.astype(values.dtype), target.array.screening_error)
            target.model[...] = values

    def keep(self, array, expected, screened=0.0):
        values = array.to_numpy()
        assert values.dtype == expected.dtype
        self.compare(values, expected, screened)
        self.pool.append(Held(array, values, f"result{len(self.log)}"))

    def compare(self, values, expected, screened=0.0):
        """Where NumPy has NaN or infinity, an absent tile may have given zero."""
        assert values.shape == expected.shape
        if expected.dtype.kind in "biu":
            assert values.tolist() == expected.tolist(), (values, expected)
            return
        known = np.isfinite(expected)
        gap = np.linalg.norm(values[known].astype(complex) - expected[known])
        root = (1 + known.sum()) ** 0.5
        single = self.single or is_single(expected.dtype)
        allowed = (1e-5 if single else 1e-12) * max(self.scale, largest(expected)) * root
        if expected.dtype == np.float16:
            allowed += self.half_rounding * largest(expected) * root
        assert gap <= screened * 1.001 + allowed, (values, expected)

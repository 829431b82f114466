"""Random statements, reductions and NumPy operations on arrays of mixed kinds, against NumPy.

After each step every array must equal its model. That finds wrong values, lost writes, results that
alias operands, stale views, and refusals that leave a mark.
"""

import itertools
import operator
import re
from collections import namedtuple

import numpy as np

import tilewise as tw
from mixed_arrays import Held, Maker, check_claims

# The value's axes are the names that were asked for.
Term = namedtuple("Term", "expression value text bare", defaults=[False])

FUNCTIONS = (np.sin, np.cos, np.abs, np.conj, np.negative, np.square, np.real)
REDUCTIONS = {
    "sum": np.sum,
    "norm": lambda x: np.sqrt(np.sum(abs(x) ** 2.0)),
    "abs_max": lambda x: abs(x).max(),
    "abs_min": lambda x: abs(x).min(),
    "max": np.max,
    "min": np.min,
}
# With `a` and `b` of one shape, `n` an axis, and `key` and `rows` indices.
# Where the two differ, NumPy's code stands before an arrow and ours after it.
COPIES = """
a + b; a - b; a * b; a / (1 + abs(b)); -a; +a; a * 2; a + 1; 1 - a; a ** 2; a + a; a * a; a - a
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


def listed(text):
    return [part.strip() for part in text.strip().replace("\n", ";").split(";")]


def is_single(held):
    return held.model.dtype in (np.float32, np.complex64)


def aligned(value, own, names):
    """With an axis for each of ``names``, of extent 1 where it has none."""
    value = np.transpose(value, [own.index(name) for name in names if name in own])
    return value[(*(slice(None) if name in own else None for name in names), ...)]


class Scene(Maker):
    def run(self, steps):
        self.log = []
        kinds = [self.statement] * 5 + [self.reduction] * 4
        kinds += [self.view, self.copy, self.copy, self.write]
        try:
            for _ in range(steps):
                self.extent, self.scale, self.wild_met = {}, 1.0, False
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
        tame = (h for h in self.pool if not (abs(h.model[np.isfinite(h.model)]) > 60).any())
        return [held for held in tame if held.model.dtype != bool and held.model.ndim < 5]

    def pick(self, shape=None):
        found = [h for h in self.usable() if shape is None or h.model.shape == tuple(shape)]
        if found and self.chance(0.65):
            held = self.rng.choice(found)
        else:
            rank = self.rng.choice([1, 2, 2, 2, 2, 3, 3, 4])
            held = self.new(self.rng.choices(self.extents, k=rank) if shape is None else shape)
        self.wild_met |= not np.isfinite(held.model).all()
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
        value = np.asarray(term.value)
        self.scale = max(self.scale, abs(value[np.isfinite(value)]).max(initial=0))
        return term._replace(value=value)

    def operand(self, names, _=0):
        own = list(names)
        if len(own) < 3 and self.chance(0.1):
            own += [self.rng.choice(own)] if own and self.chance(0.5) else [self.name()] * 2
        own = self.shuffled(own) if self.chance(0.6) else own
        held, text = self.pick([self.extent[name] for name in own]), ",".join(own)
        value = np.einsum(f"{''.join(own)}->{''.join(names)}", held.model).copy()
        self.single |= is_single(held)
        return Term(held.array[text], value, f"{held.story}[{text}]", len(own) == len(names))

    def part(self, names, depth):
        return self.term(names, self.rng.randint(0, depth))

    def product(self, names, depth):
        places = {name: self.rng.choice([1, 1, 2, 2, 3]) for name in names}
        sides = [[name for name in names if places[name] & side] for side in (1, 2)]
        room = 4 - max(map(len, sides))
        summed = [self.name() for _ in range(min(room, self.rng.choice([0, 1, 1, 2, 2])))]
        one, other = (self.part(side + summed, depth) for side in sides)
        inputs = ",".join("".join(side + summed) for side in sides)
        value = np.einsum(f"{inputs}->{''.join(names)}", one.value, other.value)
        return Term(one.expression * other.expression, value, f"({one.text} * {other.text})")

    def sum(self, names, depth):
        fewer = names[1:] if self.chance(0.15) else names
        one, other = self.part(names, depth), self.part(fewer, depth)
        sign, add = self.rng.choice([("+", operator.add), ("-", operator.sub)])
        value = add(one.value, aligned(other.value, fewer, names))
        return Term(
            add(one.expression, other.expression), value, f"({one.text} {sign} {other.text})"
        )

    def scaled(self, names, depth):
        one, number = self.part(names, depth), self.rng.choice([2, -1, 0.5, 0])
        if self.chance(0.25):
            return Term(one.expression + number, one.value + number, f"({one.text} + {number})")
        return Term(number * one.expression, number * one.value, f"({number} * {one.text})")

    def function(self, names, depth):
        one, function = self.part(names, depth), self.rng.choice(FUNCTIONS)
        if one.value.dtype.kind == "c" and function in (np.sin, np.cos):
            function = np.conj
        text = f"{function.__name__}({one.text})"
        return Term(function(one.expression), function(one.value), text)

    def quotient(self, names, depth):
        one, other = self.part(names, depth), self.operand(names)
        expression = one.expression / (1 + abs(other.expression))
        return Term(
            expression, one.value / (1 + abs(other.value)), f"{one.text}/(1+|{other.text}|)"
        )

    def along(self, names, depth):
        if len(names) < 4:
            name = self.name()
            one = self.part([*names, name], depth)
            ordered = one.value.dtype.kind != "c" and self.extent[name] and not self.wild
            how = self.rng.choice(["sum", "max", "min"]) if ordered else "sum"
            value = getattr(one.value, how)(-1)
            return Term(getattr(one.expression, how)(name), value, f"{one.text}.{how}({name})")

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
            value = np.where(aligned(kept, own, names), one.value, 0)
            expression = one.expression.mask(mask.array[text])
            return Term(expression, value, f"{one.text}.mask({mask.story}[{text}])")

    def symmetrised(self, names, depth):
        pairs = [
            p for p in itertools.combinations(names, 2) if len({*map(self.extent.get, p)}) == 1
        ]
        if pairs:
            one, pair = self.part(names, depth), self.rng.choice(pairs)
            how, sign = self.rng.choice([("symmetrize", 1), ("antisymmetrize", -1)])
            value = one.value + sign * one.value.swapaxes(*map(names.index, pair))
            expression = getattr(one.expression, how)(",".join(pair))
            return Term(expression, value, f"{one.text}.{how}{pair}")

    def settings(self):
        if self.chance(0.15):
            return {"memory_limit": self.rng.choice([1500, 6000, 20000])}
        return {"threshold": self.rng.choice([1e-9, 3, 20])} if self.chance(0.15) else {}

    def statement(self):
        self.single, target = False, self.pick() if self.chance(0.65) else None
        shape = target.model.shape if target else [None] * self.rng.choice([0, 1, 2, 2, 2, 3, 4])
        names = [self.name(extent) for extent in shape]
        right, left = self.term(names, self.rng.choice([0, 1, 1, 2, 2, 3])), ",".join(names)
        how = self.rng.choice(["=", "=", "+=", "+=", "-=", "*="]) if target else "="
        array, settings = target.array if target else tw.Array(), self.settings()
        self.log.append(f"{target and target.story}[{left}] {how} {right.text} {settings}")
        update = {"+=": operator.add, "-=": operator.sub, "*=": operator.mul}.get(how)
        expected = update(target.model, right.value) if update else right.value

        def act():
            with tw.options(**settings):
                array[left] = update(array[left], right.expression) if update else right.expression

        if target:
            self.change(target, act, np.asarray(expected))
        elif self.attempt(act):
            self.keep(array, expected, array.screening_error)

    def reduction(self):
        self.single = False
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
            expected = np.sum((one.value.conj() if how == "inner" else one.value) * terms[1].value)
        self.scale *= 10

        def act():
            with tw.options(**settings):
                self.compare(np.asarray(getattr(kept[0], how)(*kept[1:])), np.asarray(expected))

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
        shape, self.single = a.model.shape, is_single(a) or is_single(b)
        rows = self.rng.choices(range(shape[0]), k=3) if shape and shape[0] else []
        rest = {"n": self.rng.randrange(len(shape) or 1), "key": self.key(shape), "rows": rows}
        self.log.append(f"{text} with a={a.story} b={b.story} {rest}")
        self.scale = 3600
        models, arrays = {"a": a.model, "b": b.model}, {"a": a.array, "b": b.array}
        return text, a, {"np": np, **rest, **models}, {"np": np, "tw": tw, **rest, **arrays}

    def copy(self):
        text, _, models, arrays = self.numpy_step(COPIES)
        try:
            expected = np.array(eval(text.split(" -> ")[0], models))
        except (ValueError, IndexError, TypeError):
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
        needs = np.result_type(target.model, models["b"]) if "= b" in text else expected.dtype
        try:
            exec(text.split(" -> ")[0], models)
        except (ValueError, IndexError, TypeError):
            return
        self.change(
            target, lambda: exec(text.split(" -> ")[-1], arrays), expected.astype(needs), []
        )

    def attempt(self, act, *reasons):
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
        self.single |= is_single(target)
        if self.attempt(act, *reasons):
            values = target.array.to_numpy()
            self.compare(values, expected, target.array.screening_error)
            target.model[...] = values

    def keep(self, array, expected, screened=0.0):
        values = array.to_numpy()
        assert values.dtype == expected.dtype
        self.compare(values, expected, screened)
        self.pool.append(Held(array, values, f"result{len(self.log)}"))

    def compare(self, values, expected, screened=0.0):
        """Where NumPy has NaN or infinity, an absent tile may have given zero."""
        assert values.shape == expected.shape
        known = np.isfinite(expected)
        gap = np.linalg.norm(values[known] * 1.0 - expected[known])
        size = max(self.scale, abs(expected[known]).max(initial=0)) * (1 + known.sum()) ** 0.5
        assert gap <= screened * 1.001 + (1e-5 if self.single else 1e-12) * size, (values, expected)

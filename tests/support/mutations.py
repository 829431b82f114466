"""Seeded damage for the tests of readers: to bytes, words and lines, and to nested facts."""

import copy
import gzip
import re

import numpy as np

_WORDS = (
    *b"0 1 2 7 -1 +3 00 0.0 1.5 1e3 1D-3 1e-320 1e11 1e999 nan inf 4294967296 9*9 0*1".split(),
    *b"( ) * / & = , ; ! # ' \" \\ . - T \xff \x00 \x1a \xe2\x88\x92 \xd9\xa3".split(b" "),
    *(b"", b"\n", b"\r", b"9" * 19, b"9" * 5000),
)
_FACTS = (
    *(None, True, 0, 1, 2, 3, -1, 64, 65, 2**31, 2**47, 2**63, 10**30, 0.5, np.nan, np.inf),
    *("", "dense", "sparse", "empty", "symmetric", "diagonal", "nested", "compressed", "csr"),
    *("bool", "int64", "float64", "object", "U1", "Z0", [], [0], [[]], [[0, 1]], [1, 1], {}),
)


def pick(rng, items):
    return items[rng.integers(len(items))]


def damaged(rng, data):
    """One to three changes; now and then gzipped, with the stream damaged too."""
    for _ in range(pick(rng, (1, 1, 2, 3))):
        data = pick(rng, (_bytes, _word, _word, _word, _line, _line, _cut))(rng, data)
    if rng.random() < 0.1:
        data = pick(rng, (_bytes, _cut, lambda _, whole: whole))(rng, gzip.compress(data, mtime=0))
    return data


def _place(rng, count):
    """Headers are short, and get as much of the damage as all the rest."""
    return int(rng.integers(min(count, pick(rng, (40, count))) or 1))


def _bytes(rng, data):
    start, other = _place(rng, len(data)), _place(rng, len(data))
    patch = pick(rng, (b"", rng.bytes(1), data[other : other + 5]))
    return data[:start] + patch + data[start + pick(rng, (0, 1, 1, 9)) :]


def _word(rng, data):
    words = re.split(rb"([\s,=;()]+)", data)
    words[_place(rng, len(words)) // 2 * 2] = pick(rng, pick(rng, (_WORDS, words[::2])))
    return b"".join(words)


def _line(rng, data):
    lines = data.split(b"\n")
    line = lines.pop(_place(rng, len(lines)))
    for _ in range(rng.integers(3)):
        lines.insert(rng.integers(len(lines) + 1), line)
    return b"\n".join(lines)


def _cut(rng, data):
    return data[: rng.integers(len(data) + 1)]


def altered(rng, facts):
    """A copy of nested dicts and lists, with one item dropped, repeated or replaced."""
    facts = _with_lists(facts)
    holder, key = pick(rng, places := list(_places(facts)))
    action, value = rng.random(), holder[key]
    if action < 0.1:
        del holder[key]
    elif action < 0.2 and isinstance(holder, list):
        holder.insert(key, value)
    elif action < 0.4:
        other, other_key = pick(rng, places)
        holder[key] = copy.deepcopy(other[other_key])
    elif action < 0.8 and isinstance(value, np.ndarray) and value.size:
        holder[key] = changed = value.copy()
        changed.flat[rng.integers(value.size)] = pick(rng, (0, 1, 2, 127))
    elif action < 0.6 and type(value) is int:
        holder[key] += pick(rng, (-1, 1))
    else:
        holder[key] = copy.deepcopy(pick(rng, _FACTS))
    return facts


def _with_lists(facts):
    if isinstance(facts, dict):
        return {key: _with_lists(value) for key, value in facts.items()}
    return list(map(_with_lists, facts)) if isinstance(facts, list | tuple) else facts


def _places(facts):
    for key, value in facts.items() if isinstance(facts, dict) else enumerate(facts):
        yield facts, key
        if isinstance(value, dict | list):
            yield from _places(value)

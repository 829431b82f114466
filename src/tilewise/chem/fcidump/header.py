"""The Fortran namelist that opens an FCIDUMP file."""

import re
import warnings
from dataclasses import dataclass
from enum import Enum, auto

from tilewise.chem.fcidump.text import Chunk, LineError
from tilewise.chem.hamiltonian import pair_count
from tilewise.chem.host import require_host_memory
from tilewise.errors import InvalidError, TooLargeError
from tilewise.text import quoted

MOST_ORBITALS = 1000

_START = re.compile(r"^[^\S\n]*[&$][^\S\n]*FCI\b", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<comment>[!\#].*)
      | (?P<end>/|[&$](?:[^\S\n]*END)?)
      | (?P<key>[A-Z]\w*)\s*(?:\([\d\s:,]*\)\s*)?=
      | (?P<value>'[^'\n]*'|"[^"\n]*"|[^\s,;/&$!\#]+)""",
    re.IGNORECASE | re.VERBOSE,
)
_INTEGER = re.compile(r"(?:1\*)?([+-]?[0-9]{1,18})")
_REPEATED = re.compile(r"(?:([0-9]{1,18})\*)?([+-]?[0-9]{1,18})")
_ZERO_OR_FALSE = re.compile(r"(?:[0-9]+\*)?(?:[+-]?0+|\.?F.*)", re.IGNORECASE)

# Keys that, when set, change what the integrals mean.
_UNSUPPORTED = {
    "TREL": "marks relativistic spinors; only real orbitals are supported",
    "SYMLZ": "marks complex eigenfunctions of Lz; only real orbitals are supported",
}


class Layout(Enum):
    """How a file tells the orbitals of α from those of β."""

    PLAIN = auto()  # it does not, or it numbers those of β from NORB + 1
    SECTIONS = auto()  # IUHF=1
    INTERLEAVED = auto()  # UHF=.TRUE.: NORB counts spin orbitals, and the odd ones are α


@dataclass(frozen=True)
class Header:
    orbitals: int  # spatial ones
    electrons: int
    state_symmetry: int
    spin: int
    layout: Layout
    irreps: list[int] | list[list[int]] | None


@dataclass(frozen=True)
class _Entry:
    key: str
    line: int
    values: list[str]

    def fault(self, cause: str) -> LineError:
        return LineError(self.line, f"{quoted(self.key + '=' + ','.join(self.values))} {cause}")

    def integer(self) -> int:
        match = _INTEGER.fullmatch(self.values[0]) if len(self.values) == 1 else None
        if match is None:
            raise self.fault("is not one whole number")
        return int(match[1])


def read_header(chunk: Chunk) -> tuple[Header, Chunk]:
    """The header in a file's first chunk, and the rest of that chunk."""
    start = _START.search(chunk.text)
    if start is None:
        if not chunk.text.strip():
            raise InvalidError("the file is empty")
        found = quoted(chunk.text.lstrip().partition("\n")[0])
        raise LineError(1, f"not an FCIDUMP file: it has no &FCI header, and starts {found}")
    entries, rest = _read_namelist(chunk.after(start.end()))
    flags = {e.key: e for e in entries if not all(map(_ZERO_OR_FALSE.fullmatch, e.values))}
    layout = (
        Layout.SECTIONS
        if "IUHF" in flags
        else Layout.INTERLEAVED
        if "UHF" in flags
        else Layout.PLAIN
    )
    for key, cause in _UNSUPPORTED.items():
        if key in flags:
            raise flags[key].fault(cause)

    keys = ("NORB", "NELEC", "ISYM", "MS2", "ORBSYM")
    norb, nelec, isym, ms2, orbsym = (_only(entries, key) for key in keys)
    if norb is None or nelec is None:
        missing = "NORB" if norb is None else "NELEC"
        raise LineError(chunk.line_at(start.end()), f"the header does not give {missing}")
    listed, electrons = norb.integer(), nelec.integer()
    if listed < 1:
        raise norb.fault("must be at least 1")
    each = 2 if layout is Layout.INTERLEAVED else 1
    if listed % each:
        raise flags["UHF"].fault(f"marks integrals over spin orbitals, but NORB={listed} is odd")
    if (orbitals := listed // each) > MOST_ORBITALS:
        raise TooLargeError(
            f"line {norb.line}: NORB={listed} is past the limit of {each * MOST_ORBITALS}"
        )
    needed = 8 * pair_count((1 if layout is Layout.PLAIN else 2) * pair_count(orbitals))
    require_host_memory(needed, f"line {norb.line}: the integrals of NORB={listed}")
    if not 0 < electrons <= 2 * orbitals:
        raise nelec.fault(f"must be from 1 to {2 * orbitals}, the number of spin orbitals")
    spin = ms2.integer() if ms2 and ms2.values else electrons % 2
    if ms2 and ((electrons + spin) % 2 or abs(spin) > min(electrons, 2 * orbitals - electrons)):
        raise ms2.fault(f"is impossible for {electrons} electrons in {orbitals} orbitals")
    state = isym.integer() if isym and isym.values else 1
    irreps = _irreps(orbsym, listed) if orbsym and orbsym.values else None
    by_spin = [irreps[::2], irreps[1::2]] if irreps and each == 2 else irreps
    return Header(orbitals, electrons, state, spin, layout, by_spin), rest


def _irreps(orbsym: _Entry, orbitals: int) -> list[int] | None:
    runs = [_REPEATED.fullmatch(value) for value in orbsym.values]
    counts = [int(run[1] or 1) for run in runs if run]
    if all(runs) and sum(counts) == orbitals:
        return [int(run[2]) for run, n in zip(runs, counts, strict=True) if run for _ in range(n)]
    cause = f"does not label {orbitals} orbitals; the point group is not used"
    warnings.warn(str(orbsym.fault(cause)), stacklevel=5)
    return None


def _read_namelist(chunk: Chunk) -> tuple[list[_Entry], Chunk]:
    entries: list[_Entry] = []
    line, position = chunk.first_line, 0
    for token in _TOKEN.finditer(chunk.text):
        line += chunk.text.count("\n", position, token.start())
        position = token.start()
        if token["end"]:
            return entries, chunk.after(token.end())
        if token["key"]:
            entries.append(_Entry(token["key"].upper(), line, []))
        elif token["value"] and entries:
            entries[-1].values.append(token["value"])
    cause = 'the header that starts here has no closing "/" or "&END": is the file truncated?'
    raise LineError(chunk.first_line, cause)


def _only(entries: list[_Entry], key: str) -> _Entry | None:
    found = [entry for entry in entries if entry.key == key]
    for entry in found[1:]:
        if entry.values != found[0].values:
            raise entry.fault(f"contradicts the {key} on line {found[0].line}")
    return found[0] if found else None

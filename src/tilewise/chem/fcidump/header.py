"""The Fortran namelist that opens an FCIDUMP file."""

import os
import re
from dataclasses import dataclass

from tilewise.chem.fcidump.text import Chunk, LineError, quoted
from tilewise.chem.hamiltonian import pair_count
from tilewise.errors import InvalidError, TooLargeError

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
_ZERO_OR_FALSE = re.compile(r"(?:[0-9]+\*)?(?:[+-]?0+|\.?F.*)", re.IGNORECASE)

# Keys that, when set, change what the integrals mean.
_OPEN_SHELL = "only closed shells with restricted orbitals are supported"
_UNSUPPORTED = {
    "IUHF": f"marks unrestricted integrals; {_OPEN_SHELL}",
    "UHF": f"marks unrestricted integrals; {_OPEN_SHELL}",
    "MS2": f"is an open shell; {_OPEN_SHELL}",
    "TREL": "marks relativistic spinors; only real orbitals are supported",
    "SYMLZ": "marks complex eigenfunctions of Lz; only real orbitals are supported",
}


@dataclass(frozen=True)
class Header:
    orbitals: int
    electrons: int
    state_symmetry: int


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
    for entry in entries:
        if entry.key in _UNSUPPORTED and not all(map(_ZERO_OR_FALSE.fullmatch, entry.values)):
            raise entry.fault(_UNSUPPORTED[entry.key])

    norb, nelec, isym = (_only(entries, key) for key in ("NORB", "NELEC", "ISYM"))
    if norb is None or nelec is None:
        missing = "NORB" if norb is None else "NELEC"
        raise LineError(chunk.line_at(start.end()), f"the header does not give {missing}")
    orbitals, electrons = norb.integer(), nelec.integer()
    if orbitals < 1:
        raise norb.fault("must be at least 1")
    _check_size(orbitals, norb.line)
    if not 0 < electrons <= 2 * orbitals:
        raise nelec.fault(f"must be from 2 to {2 * orbitals}, twice NORB")
    if electrons % 2:
        raise nelec.fault(f"is odd, so this {_UNSUPPORTED['MS2']}")
    return Header(orbitals, electrons, isym.integer() if isym and isym.values else 1), rest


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


def _check_size(orbitals: int, line: int) -> None:
    if orbitals > MOST_ORBITALS:
        raise TooLargeError(f"line {line}: NORB={orbitals} is past the limit of {MOST_ORBITALS}")
    if not hasattr(os, "sysconf"):
        return
    needed = 8 * pair_count(pair_count(orbitals))
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > installed:
        raise TooLargeError(
            f"line {line}: the integrals of NORB={orbitals} need {needed / 2**30:.1f} GiB, "
            f"and this machine has {installed / 2**30:.1f} GiB"
        )

"""From an FCIDUMP file's records to a Hamiltonian, with the checks that the file is whole."""

import io
import os
import warnings
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.fcidump.header import Header, read_header
from tilewise.chem.fcidump.records import Records, parse_records
from tilewise.chem.fcidump.text import LineError, read_chunks
from tilewise.chem.hamiltonian import Floats, Hamiltonian, Indices, pair_count, pair_index
from tilewise.disk import as_path, file_error
from tilewise.errors import FileError, InvalidError, TooLargeError

# Repeats of an integral may differ by their rounding, in files written with six decimals too.
_REPEAT_TOLERANCE = 2e-6
# From this many bytes on, loading the compiled parser pays.
_LARGE = 1 << 25
# The most text that a file may hold: so many characters for each order of each integral, and more.
_LINE_ALLOWANCE, _SPARE_TEXT = 256, 1 << 24
# What an unrestricted file holds between its lines 0 0 0 0, with the indices that each part uses.
_SECTIONS = {
    "alpha-alpha integrals": 4,
    "beta-beta integrals": 4,
    "alpha-beta integrals": 4,
    "one-electron integrals of alpha": 2,
    "one-electron integrals of beta": 2,
    "core energy": 0,
}


def read_fcidump(path: str | os.PathLike[str]) -> Hamiltonian:
    """Read an FCIDUMP file, plain or gzipped; restricted, or unrestricted with ``IUHF=1``.

    Raises
    ------
    FileError
        The file cannot be read, is damaged or truncated, or holds complex integrals.
        The message names the line and the cause.
    TooLargeError
        It is past a limit, or its integrals would not fit in this machine's memory.
    """
    name = as_path(path, "an FCIDUMP file")
    try:
        with open(name, "rb") as file:
            header, store = _read(file)
    except OSError as error:
        raise file_error("read", name, error) from None
    except MemoryError as error:
        raise TooLargeError(f"{name}: {error}") from None
    except InvalidError as error:
        raise FileError(f"{name}: {error}") from None

    if not _given(store.core_energy).all():
        cause = "has no core energy (a line ending 0 0 0 0), so total energies leave it out"
        warnings.warn(f"{name} {cause}; if it should have one, it is truncated", stacklevel=2)
    if header.state_symmetry > 1 and not header.spin and not header.unrestricted:
        cause = "but a closed shell is totally symmetric, and that is the state computed"
        warnings.warn(f"{name} has ISYM={header.state_symmetry}, {cause}", stacklevel=2)
    h = store.one_electron[store.pairs]
    has_energies = _given(store.orbital_energies).all()
    return Hamiltonian(
        electrons=header.electrons,
        one_electron=h if header.unrestricted else h[0],
        two_electron=store.two_electron,
        core_energy=float(store.core_energy[0]) + 0.0,
        orbital_energies=store.orbital_energies if has_energies else None,
        spin=header.spin,
        irreps=header.irreps,
    )


class _Store:
    """One slot for each distinct quantity that a file can give."""

    def __init__(self, orbitals: int, unrestricted: bool) -> None:
        self.orbitals, self.unrestricted = orbitals, unrestricted
        self.section = 0
        p, sets = np.arange(orbitals), np.arange(1 + unrestricted)
        self.pairs = pair_index(p[:, None], p) + pair_count(orbitals) * sets[:, None, None]
        pairs = len(sets) * pair_count(orbitals)
        # Untouched pages cost nothing, so a header alone cannot use up memory.
        self.slots = np.zeros(pair_count(pairs) + pairs + orbitals + 2)
        self.starts = np.cumsum([pair_count(pairs), pairs, orbitals, 1])
        # The last slot takes the separators and the orbital energies of an unrestricted file.
        self.two_electron, self.one_electron, self.orbital_energies, self.core_energy, _ = np.split(
            self.slots, self.starts
        )

    def add(self, records: Records) -> None:
        slots = self._slots_of(records)
        # An explicit zero is kept as -0.0, which tells it from a slot that was never given.
        values = np.where(records.values == 0, -0.0, records.values)
        before = self.slots[slots]
        # Written backwards, so that the first of several repeats stays and a later one is blamed.
        self.slots[slots[::-1]] = values[::-1].copy()
        first = np.where(_given(before), before, self.slots[slots])
        conflict = (np.abs(first - values) > _REPEAT_TOLERANCE) & (slots < self.starts[-1])
        records.refuse(
            conflict,
            f"contradicts the value {first[conflict.argmax()] + 0.0:.10g} given earlier for the "
            "same integral (real orbitals and chemists' order (pq|rs) are assumed)",
        )

    def _slots_of(self, records: Records) -> Indices:
        indices = records.indices
        if indices.min() < 0 or indices.max() > self.orbitals:
            outside = (indices.min(axis=0) < 0) | (indices.max(axis=0) > self.orbitals)
            records.refuse(outside, f"has an orbital index out of range: NORB is {self.orbitals}")
        p, q, r, s = indices - 1
        pq, rs = pair_index(p, q), pair_index(r, s)
        if self.unrestricted:
            sections = self._sections_of(records)
            pq += pair_count(self.orbitals) * np.isin(sections, (1, 4))
            rs += pair_count(self.orbitals) * np.isin(sections, (1, 2))
        slots = pair_index(pq, rs)
        if indices.all():
            return slots
        used = indices > 0
        count = used.sum(axis=0)
        records.refuse(
            (used[1:] > used[:-1]).any(axis=0) | (count == 3),
            "has a misplaced index 0: orbitals count from 1, and the forms are "
            "p q r s, p q 0 0, p 0 0 0 and 0 0 0 0",
        )
        one_electron, energies, core, unused = self.starts
        others = [one_electron + pq, energies + p, core]
        if self.unrestricted:
            others[1:] = unused, np.where(sections < len(_SECTIONS) - 1, unused, core)
        return np.asarray(np.select([count == 2, count == 1, count == 0], others, slots))

    def _sections_of(self, records: Records) -> Indices:
        count = (records.indices > 0).sum(axis=0)
        sections = self.section + np.cumsum(count == 0) - (count == 0)
        self.section = int(sections[-1] + (count[-1] == 0))
        expected = np.take(list(_SECTIONS.values()), sections, mode="clip")
        ends = (count == 0) & (records.values == 0)
        layout = ", ".join(_SECTIONS)
        records.refuse(
            (count != expected) & (count != 1) & ~ends,
            f"is out of place: with IUHF=1, lines '0.0 0 0 0 0' separate the {layout}",
        )
        return np.asarray(sections)

    def first_gap(self, ends_with_core: bool) -> str | None:
        """Something that every whole file has and this one lacks.

        The format has no end marker and leaves zeros out. But each section ends with a diagonal
        element, and no molecule has a zero there. Model Hamiltonians do, so a file that ends with
        the core energy, as most programs write it, need only use each of its orbitals.
        """
        if self.unrestricted and self.section < len(_SECTIONS) - 1:
            return f"the end of the {list(_SECTIONS)[self.section]}"
        pp = self.pairs.diagonal(axis1=1, axis2=2)
        has_one_electron = np.asarray(_given(self.one_electron[self.pairs]).all(axis=0))
        has_repulsion = _given(self.two_electron[pair_index(pp, pp)]).all(axis=0)
        has_energy = _given(self.orbital_energies)
        if not has_one_electron.any():
            return "any one-electron integrals"
        if not has_repulsion.any():
            return "any two-electron integrals (pp|pp)"
        wanted = {"integrals for orbital {0}": has_one_electron.any(axis=0) | has_repulsion}
        if not ends_with_core:
            wanted["the one-electron integral {0} {0} 0 0"] = has_one_electron.diagonal()
            wanted["the two-electron integral {0} {0} {0} {0}"] = has_repulsion
            wanted["the energy of orbital {0}"] = has_energy | ~has_energy.any()
        for description, present in wanted.items():
            if not present.all():
                return description.format(present.argmin() + 1)
        return None


def _given(slots: Floats) -> NDArray[np.bool_]:
    return np.asarray(slots.view(np.int64) != 0)


def _read(file: io.BufferedReader) -> tuple[Header, _Store]:
    chunks = read_chunks(file)
    header, rest = read_header(next(chunks))
    store = _Store(header.orbitals, header.unrestricted)
    last, size, seen = None, os.fstat(file.fileno()).st_size, 0
    most = _SPARE_TEXT + _LINE_ALLOWANCE * (3 if header.unrestricted else 1) * header.orbitals**4
    for chunk in chain([rest], chunks):
        seen += len(chunk.text)
        if seen > most:
            limit = f"{most:,} characters, the limit for NORB={header.orbitals}"
            raise TooLargeError(f"line {chunk.first_line}: the text goes on past {limit}")
        records = parse_records(chunk, compiled=max(size, seen) >= _LARGE)
        if len(records.values):
            store.add(records)
            last = records
    if last is None:
        raise LineError(rest.first_line, "the file is truncated: no integrals follow the header")
    if gap := store.first_gap(ends_with_core=not last.indices[:, -1].any()):
        line, _ = last.line(len(last.values) - 1)
        raise LineError(line, f"the file ends without {gap}: it is truncated, or NORB is wrong")
    return header, store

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
from tilewise.errors import InvalidError, TooLargeError

# Repeats of an integral may differ by their rounding, in files written with six decimals too.
_REPEAT_TOLERANCE = 2e-6


def read_fcidump(path: str | os.PathLike[str]) -> Hamiltonian:
    """Read a closed-shell FCIDUMP file, plain or gzipped.

    Raises
    ------
    InvalidError
        The file cannot be read, is damaged or truncated, or holds an open shell or complex
        integrals. The message names the line and the cause.
    TooLargeError
        Its integrals would not fit in this machine's memory.
    """
    if not isinstance(path, str | os.PathLike):
        raise InvalidError(f"expected the path of an FCIDUMP file, not {type(path).__name__}")
    name = os.fsdecode(path)
    try:
        with open(path, "rb") as file:
            header, store = _read(file)
    except OSError as error:
        raise InvalidError(f"cannot read {name}: {error.strerror or error}") from None
    except MemoryError as error:
        raise TooLargeError(f"{name}: {error}") from None
    except InvalidError as error:
        raise InvalidError(f"{name}: {error}") from None

    if not _given(store.core_energy).all():
        cause = "has no core energy (a line ending 0 0 0 0), so total energies leave it out"
        warnings.warn(f"{name} {cause}; if it should have one, it is truncated", stacklevel=2)
    if header.state_symmetry > 1:
        cause = "but a closed shell is totally symmetric, and that is the state computed"
        warnings.warn(f"{name} has ISYM={header.state_symmetry}, {cause}", stacklevel=2)
    p = np.arange(header.orbitals)
    return Hamiltonian(
        electrons=header.electrons,
        one_electron=store.one_electron[pair_index(p[:, None], p)],
        two_electron=store.two_electron,
        core_energy=float(store.core_energy[0]) + 0.0,
        orbital_energies=store.orbital_energies if _given(store.orbital_energies).all() else None,
    )


class _Store:
    """One slot for each distinct quantity that a file can give."""

    def __init__(self, orbitals: int) -> None:
        self.orbitals = orbitals
        pairs = pair_count(orbitals)
        # Untouched pages cost nothing, so a header alone cannot use up memory.
        self.slots = np.zeros(pair_count(pairs) + pairs + orbitals + 1)
        self.starts = np.cumsum([pair_count(pairs), pairs, orbitals])
        self.two_electron, self.one_electron, self.orbital_energies, self.core_energy = np.split(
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
        conflict = np.abs(first - values) > _REPEAT_TOLERANCE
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
        pq = pair_index(p, q)
        slots = pair_index(pq, pair_index(r, s))
        if indices.all():
            return slots
        used = indices > 0
        count = used.sum(axis=0)
        records.refuse(
            (used[1:] > used[:-1]).any(axis=0) | (count == 3),
            "has a misplaced index 0: orbitals count from 1, and the forms are "
            "p q r s, p q 0 0, p 0 0 0 and 0 0 0 0",
        )
        one_electron, energies, core = self.starts
        others = [one_electron + pq, energies + p, core]
        return np.asarray(np.select([count == 2, count == 1, count == 0], others, slots))

    def first_gap(self, ends_with_core: bool) -> str | None:
        """Something that every whole file has and this one lacks.

        The format has no end marker and leaves zeros out. But each section ends with a diagonal
        element, and no molecule has a zero there. Model Hamiltonians do, so a file that ends with
        the core energy, as most programs write it, need only use each of its orbitals.
        """
        p = np.arange(self.orbitals)
        pp = pair_index(p, p)
        has_one_electron = _given(self.one_electron[pair_index(p[:, None], p)])
        has_repulsion = _given(self.two_electron[pair_index(pp, pp)])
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
    store = _Store(header.orbitals)
    last = None
    for records in map(parse_records, chain([rest], chunks)):
        if len(records.values):
            store.add(records)
            last = records
    if last is None:
        raise LineError(rest.first_line, "the file is truncated: no integrals follow the header")
    if gap := store.first_gap(ends_with_core=not last.indices[:, -1].any()):
        line, _ = last.line(len(last.values) - 1)
        raise LineError(line, f"the file ends without {gap}: it is truncated, or NORB is wrong")
    return header, store

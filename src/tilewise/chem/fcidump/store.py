"""One slot for each distinct quantity that a file can give, and what an empty one means."""

import numpy as np
from numpy.typing import NDArray

from tilewise.chem.fcidump.header import Header, Layout
from tilewise.chem.fcidump.records import Records
from tilewise.chem.fcidump.symmetry import REPEAT_TOLERANCE, Symmetry, complete, given, symmetry_of
from tilewise.chem.hamiltonian import Floats, Indices, pair_count, pair_index
from tilewise.chem.host import require_host_memory
from tilewise.errors import InvalidError

# An integral that spin forbids may be listed, if it is this small.
_NOISE = 1e-10
# What a file with IUHF=1 holds between its lines 0 0 0 0, with the indices that each part uses.
_SECTIONS = {
    "alpha-alpha integrals": 4,
    "beta-beta integrals": 4,
    "alpha-beta integrals": 4,
    "one-electron integrals of alpha": 2,
    "one-electron integrals of beta": 2,
    "core energy": 0,
}


class Store:
    def __init__(self, header: Header) -> None:
        self.orbitals, self.layout, self.section = header.orbitals, header.layout, 0
        self.crossed: Floats | None = None  # made when the first such integral comes
        self._clash: InvalidError | None = None  # between a direct integral and its crossed one
        self._allocate(1 if header.layout is Layout.PLAIN else 2)

    def _allocate(self, sets: int) -> None:
        self.unrestricted, p = sets == 2, np.arange(self.orbitals)
        self.pairs = pair_index(p[:, None], p) + pair_count(len(p)) * np.arange(sets)[:, None, None]
        pairs = sets * pair_count(len(p))
        # Untouched pages cost nothing, so a header alone cannot use up memory.
        self.slots = np.zeros(pair_count(pairs) + pairs + len(p) + 2)
        self.starts = np.cumsum([pair_count(pairs), pairs, len(p), 1])
        # The last slot takes what is not kept: separators, and unrestricted orbital energies.
        self.two_electron, self.one_electron, self.orbital_energies, self.core_energy, _ = np.split(
            self.slots, self.starts
        )

    def _make_room_for_beta(self) -> None:
        needed = 8 * pair_count(2 * pair_count(self.orbitals))
        require_host_memory(needed, "the integrals of alpha and beta orbitals")
        direct, crossed, h, core = (
            self.two_electron,
            self.crossed,
            self.one_electron,
            self.core_energy,
        )
        self._allocate(2)
        self.two_electron[: len(direct)], self.one_electron[: len(h)] = direct, h
        self.core_energy[:] = core
        if crossed is not None:
            self.crossed = np.zeros(len(self.two_electron))
            self.crossed[: len(crossed)] = crossed

    def add(self, records: Records) -> None:
        slots, crosses = self._slots_of(records)
        values, rows = np.where(records.values == 0, -0.0, records.values), np.flatnonzero(crosses)
        first, places = values.copy(), slots[rows]
        slots[rows] = self.starts[-1]
        np.copyto(first, _put(self.slots, slots, values), where=slots < self.starts[-1])
        if len(rows):
            if self.crossed is None:
                require_host_memory(2 * self.slots.nbytes, "integrals listed in this order")
                self.crossed = np.zeros(len(self.two_electron))
            first[rows], slots[rows] = _put(self.crossed, places, values[rows]), places
        _refuse_changes(records, first, "the same integral")
        if self.crossed is not None and self._clash is None:
            other = np.where(crosses, self.slots[slots], self.crossed.take(slots, mode="clip"))
            first = np.where(given(other) & (slots < self.starts[0]), other, values)
            try:
                _refuse_changes(records, first, "what is the same integral over real orbitals")
            except InvalidError as clash:
                self._clash = clash

    def settle_symmetry(self) -> None:
        """Keep ``crossed`` only if the integrals have no more than fourfold symmetry."""
        if self.crossed is None:
            return
        integrals = self.two_electron, self.crossed, self.one_electron[self.pairs[0]]
        symmetry = symmetry_of(*integrals)
        if symmetry is Symmetry.EIGHTFOLD and self._clash is not None:
            raise self._clash
        if symmetry is Symmetry.UNKNOWN:
            raise InvalidError(
                "cannot tell whether (pq|sr) equals (pq|rs) or is zero where only one is listed. "
                "For real orbitals, write each integral with p >= q and r >= s; for complex ones, "
                "list both forms of some integral, with 0.0 for one that vanishes"
            )
        complete(*integrals, symmetry)
        if symmetry is Symmetry.EIGHTFOLD:
            self.crossed = None

    def _slots_of(self, records: Records) -> tuple[Indices, NDArray[np.bool_]]:
        """And which records are crossed integrals, whose slots count in that array."""
        (p, q, r, s), left, right = self._orbitals_of(records)
        pq, rs = pair_index(p, q), pair_index(r, s)
        if self.unrestricted:
            pq += pair_count(self.orbitals) * (left == 1)
            rs += pair_count(self.orbitals) * (right == 1)
        slots, crosses = pair_index(pq, rs), (p - q) * (r - s) < 0
        one_electron, energies, core, unused = self.starts
        if not records.indices.all():
            used = records.indices > 0
            count = used.sum(axis=0)
            records.refuse(
                (used[1:] > used[:-1]).any(axis=0) | (count == 3),
                "has a misplaced index 0: orbitals count from 1, and the forms are "
                "p q r s, p q 0 0, p 0 0 0 and 0 0 0 0",
            )
            others = [one_electron + pq, unused if self.unrestricted else energies + p, core]
            slots = np.select([count == 2, count == 1, count == 0], others, slots)
        if self.unrestricted:
            ignored = np.minimum(left, right) < 0
            slots[ignored], crosses[ignored] = unused, False
        return slots, crosses

    def _orbitals_of(self, records: Records) -> tuple[Indices, Indices | int, Indices | int]:
        """The spatial orbitals from 0, and the spin of each pair; -1 marks a line to pass over."""
        n, indices = self.orbitals, records.indices
        highest = n if self.layout is Layout.SECTIONS else 2 * n
        listed = 2 * n if self.layout is Layout.INTERLEAVED else n
        out_of_range = f"has an orbital index out of range: NORB is {listed}"
        if indices.min() < 0 or indices.max() > highest:
            outside = (indices.min(axis=0) < 0) | (indices.max(axis=0) > highest)
            records.refuse(outside, out_of_range)
        if self.layout is Layout.SECTIONS:
            sections = self._sections_of(records)
            separates = ~indices.any(axis=0) & (sections < len(_SECTIONS) - 1)
            left = np.where(separates, -1, np.isin(sections, (1, 4)))
            return indices - 1, left, np.isin(sections, (1, 2)).astype(np.int64)
        if not self.unrestricted and indices.max() <= n:
            return indices - 1, 0, 0
        if self.layout is Layout.PLAIN:
            spins, orbitals = np.divmod(indices - 1, n)
            cause = f"{out_of_range}, and beta orbitals numbered after it pair only with each other"
        else:
            orbitals, spins = np.divmod(indices - 1, 2)
            cause = "changes an electron's spin: with UHF set, odd orbitals are alpha and even beta"
        flips = ((spins[::2] != spins[1::2]) & (indices[::2] > 0) & (indices[1::2] > 0)).any(axis=0)
        records.refuse(flips & (np.abs(records.values) > _NOISE), cause)
        if not self.unrestricted:
            self._make_room_for_beta()
        left, right = np.where(flips, -1, np.where(indices[::2] > 0, spins[::2], 0))
        return orbitals, left, right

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

    def first_gap(self, last: Indices) -> str | None:
        """Something that a whole file would have and this one lacks, given its last line's indices.

        The format has no end marker and leaves zeros out. A file that ends with the core energy,
        as most programs write it, need only use each of its orbitals. In any other the diagonal
        elements, with which a section ends, must all be there, unless it is a lattice model's.
        """
        if self.layout is Layout.SECTIONS and self.section < len(_SECTIONS) - 1:
            return f"the end of the {list(_SECTIONS)[self.section]}"
        pp = self.pairs.diagonal(axis1=1, axis2=2)
        has_h = np.asarray(given(self.one_electron[self.pairs]).all(axis=0))
        coulomb = self.two_electron[pair_index(pp[:, :, None], pp[:, None])]
        has_coulomb = np.asarray(given(coulomb).all(axis=0))
        has_exchange = given(self.two_electron[pair_index(self.pairs, self.pairs)]).all(axis=0)
        has_energy, has_diagonal = given(self.orbital_energies), has_h.diagonal()
        # No molecule lacks a diagonal element of h, or a Coulomb integral, or all exchange.
        lattice = not (has_coulomb.all() and (len(has_h) == 1 or np.tril(has_exchange, -1).any()))
        if not has_h.any() and (last.any() or not lattice):
            return "any one-electron integrals"
        if not has_coulomb.any() and (has_diagonal.all() or last.any()):
            return "any two-electron integrals (pp|qq)"
        wanted = {"integrals for orbital {0}": (has_h | has_coulomb).any(axis=0)}
        if last.any():
            if not lattice:
                wanted["the one-electron integral {0} {0} 0 0"] = has_diagonal
            elif not last[2]:
                wanted["one-electron integrals for orbital {0}"] = has_h.any(axis=0)
            if not lattice or (last[2] and has_diagonal.all()):
                wanted["the two-electron integral {0} {0} {0} {0}"] = has_coulomb.diagonal()
            wanted["the energy of orbital {0}"] = has_energy | ~has_energy.any()
        for description, present in wanted.items():
            if not present.all():
                return description.format(present.argmin() + 1)
        return None


def _put(array: Floats, slots: Indices, values: Floats) -> Floats:
    """Write the values, and return the first that each one's slot was ever given."""
    before = array[slots]
    # Written backwards, so that the first of several repeats stays and a later one is blamed.
    array[slots[::-1]] = values[::-1].copy()
    return np.where(given(before), before, array[slots])


def _refuse_changes(records: Records, first: Floats, what: str) -> None:
    changed = np.abs(first - records.values) > REPEAT_TOLERANCE
    records.refuse(
        changed,
        f"contradicts the value {first[changed.argmax()] + 0.0:.10g} given for {what} "
        "(chemists' order (pq|rs) is assumed)",
    )

"""From an FCIDUMP file's records to a Hamiltonian, with the checks that the file is whole."""

import io
import os
import warnings
from itertools import chain

from tilewise.chem.fcidump.header import Header, read_header
from tilewise.chem.fcidump.records import parse_records
from tilewise.chem.fcidump.store import Store
from tilewise.chem.fcidump.symmetry import given
from tilewise.chem.fcidump.text import LineError, read_chunks
from tilewise.chem.hamiltonian import Hamiltonian
from tilewise.disk import as_path, file_error
from tilewise.errors import FileError, InvalidError, TooLargeError, printable

# From this many bytes on, loading the compiled parser pays.
_LARGE = 1 << 25
# The most text that a file may hold: so many characters for each order of each integral, and more.
_LINE_ALLOWANCE, _SPARE_TEXT = 256, 1 << 24


def read_fcidump(path: str | os.PathLike[str]) -> Hamiltonian:
    """Read an FCIDUMP file, plain or gzipped, over restricted or unrestricted orbitals.

    Args:
        path: The file.

    Raises:
        FileError: The file cannot be read, is damaged or truncated, or holds complex integrals. The
            message names the line and the cause.
        TooLargeError: It is past a limit, or its integrals would not fit in this machine's memory.

    Examples:
        >>> from tilewise import chem
        >>> chem.read_fcidump("examples/molecules/h2o_sto3g.fcidump.gz").electrons
        10
    """
    name = as_path(path, "an FCIDUMP file")
    try:
        with open(name, "rb") as file:
            header, store = _read(file)
    except OSError as error:
        raise file_error("read", name, error) from None
    except MemoryError as error:
        raise TooLargeError(f"{printable(name)}: {error}") from None
    except InvalidError as error:
        raise FileError(f"{name}: {error}") from None

    if not given(store.core_energy).all():
        cause = "has no core energy (a line ending 0 0 0 0), so total energies leave it out"
        warnings.warn(
            f"{printable(name)} {cause}; if it should have one, it is truncated", stacklevel=2
        )
    if header.state_symmetry > 1 and not header.spin and not store.unrestricted:
        cause = "but a closed shell is totally symmetric, and that is the state computed"
        warnings.warn(f"{printable(name)} has ISYM={header.state_symmetry}, {cause}", stacklevel=2)
    h = store.one_electron[store.pairs]
    has_energies = given(store.orbital_energies).all()
    return Hamiltonian(
        electrons=header.electrons,
        one_electron=h if store.unrestricted else h[0],
        two_electron=store.two_electron,
        core_energy=float(store.core_energy[0]) + 0.0,
        orbital_energies=store.orbital_energies if has_energies else None,
        spin=header.spin,
        irreps=header.irreps,
        crossed=store.crossed,
    )


def _read(file: io.BufferedReader) -> tuple[Header, Store]:
    chunks = read_chunks(file)
    header, rest = read_header(next(chunks))
    store = Store(header)
    last, size, seen = None, os.fstat(file.fileno()).st_size, 0
    for chunk in chain([rest], chunks):
        seen += len(chunk.text)
        most = _SPARE_TEXT + _LINE_ALLOWANCE * (4 if store.unrestricted else 1) * header.orbitals**4
        if seen > most:
            limit = f"{most:,} characters, the limit for NORB={header.orbitals}"
            raise TooLargeError(f"line {chunk.first_line}: the text goes on past {limit}")
        records = parse_records(chunk, compiled=max(size, seen) >= _LARGE)
        if len(records.values):
            store.add(records)
            last = records
    if last is None:
        raise LineError(rest.first_line, "the file is truncated: no integrals follow the header")
    store.settle_symmetry()
    if gap := store.first_gap(last.indices[:, -1]):
        line, _ = last.line(len(last.values) - 1)
        raise LineError(
            line,
            f"the file ends without {gap}: it is truncated, or NORB is wrong. If what it lacks is "
            "zero, as in a model, list one such zero and end the file with the line 0.0 0 0 0 0",
        )
    return header, store

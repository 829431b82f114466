"""The reader takes every spelling of the same integrals, and refuses damaged files by line."""

import gzip
import re
import tracemalloc
import warnings

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import EXAMPLES, WATER, full_repulsion, load, path_of, text_of
from tilewise.chem import Hamiltonian, read_fcidump
from tilewise.chem.fcidump import reader
from tilewise.chem.fcidump import text as text_module

TEXT = text_of(WATER)
LINES = TEXT.splitlines()
HEADER, BODY = "\n".join(LINES[:4]) + "\n", "\n".join(LINES[4:]) + "\n"
RECORDS = [(float(v), *map(int, rest)) for v, *rest in map(str.split, LINES[4:])]
ENERGY_LINES = "".join(f"{0.1 * p} {p} 0 0 0\n" for p in range(1, 8))


def written(records, line="{!r} {} {} {} {}\n"):
    return HEADER + "".join(line.format(*record) for record in records)


def with_line(number, text):
    return "\n".join([*LINES[: number - 1], text, *LINES[number:]]) + "\n"


def every_permutation():
    for value, p, q, r, s in RECORDS:
        for left in {(p, q), (q, p)}:
            for right in {(r, s), (s, r)}:
                yield (value, *left, *right)
                if r:
                    yield (value, *right, *left)


@pytest.fixture(params=["many chunks", "one chunk", "compiled"])
def read(request, tmp_path, monkeypatch):
    if request.param != "one chunk":
        monkeypatch.setattr(text_module, "_CHUNK", 300)
    if request.param == "compiled":
        monkeypatch.setattr(reader, "_LARGE", 0)

    def read(content):
        path = tmp_path / "FCIDUMP"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_fcidump(path)

    return read


def assert_water(hamiltonian):
    water = load("h2o_sto3g")
    assert (hamiltonian.electrons, hamiltonian.core_energy) == (10, water.core_energy)
    np.testing.assert_array_equal(hamiltonian.one_electron, water.one_electron)
    np.testing.assert_array_equal(hamiltonian.two_electron, water.two_electron)


def test_every_record_lands_in_its_place():
    h, eri = np.zeros((8, 8)), np.zeros((8,) * 4)
    for value, p, q, r, s in every_permutation():
        if r:
            eri[p, q, r, s] = value
        else:
            h[p, q] = value
    water = read_fcidump(str(WATER))
    assert (water.orbitals, water.electrons, water.core_energy) == (7, 10, h[0, 0])
    np.testing.assert_array_equal(water.one_electron, h[1:, 1:])
    np.testing.assert_array_equal(full_repulsion(water), eri[1:, 1:, 1:, 1:])
    np.testing.assert_array_equal(water.repulsion(*np.indices((7,) * 4)), eri[1:, 1:, 1:, 1:])
    assert water.orbital_energies is None


@pytest.mark.parametrize(
    "header",
    [
        " &FCI NORB=  7,NELEC= 10,MS2= 0,\n  ORBSYM=1,1,3,1,2,1,3,\n  ISYM=1,\n /\n",
        "&FCI\nNORB=7\nNELEC=10\nMS2=0\nORBSYM=0,0,3,\n0,2,\n0,3\n&END\n",
        " &FCI NORB= 7 NELEC= 10 MS2=  0\n ISYM=1 UHF=.FALSE.\n &END\n",
        "&fci nelec = 10, norb = 7, uhf = f, iuhf=0 &end\n",
        " $FCI NORB=7,NELEC=10,ORBSYM=2*1,3,4*1 $END\n",
        "&FCI NORB=1*7,NELEC=+10,ORBSYM(1:7)=7*1,SYMLZ=7*0,TREL=.false./\n",
        "&FCI TITLE='a/b &END NORB=3', PNTGRP=C2v NORB=7, ! NORB=9 /\n NELEC=10, T=1.5 /\n",
        "Water, by hand\n\n# 7 orbitals\n&FCI NORB=7,NELEC=10,NORB=7\n&\n",
    ],
)
def test_headers(read, header):
    assert_water(read(header + BODY))


SPELLINGS = {
    "gzip": gzip.compress(TEXT.encode()),
    "gzip in two members": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "gzip of UTF-16": gzip.compress(TEXT.encode("utf-16")),
    "CRLF": TEXT.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    **{
        name: TEXT.replace("\n", "\r\n").encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
    },
    "Latin-1 comment": ("! 0.96 Å (planar)\n" + TEXT + "# Å, end").encode("latin-1"),
    "tabs": re.sub(" +", "\t", TEXT),
    "no-break spaces": TEXT.replace(" ", "\xa0"),
    "blank lines": "\n" + TEXT.replace("\n", "\n \n\n"),
    "no final newline": TEXT.rstrip(),
    "DOS end mark": TEXT + "\x1a",
    "D exponents": HEADER + BODY.replace("e", "D"),
    "d exponents": HEADER + BODY.replace("e", "d"),
    "exponents without a letter": HEADER + re.sub("e([+-])", r"\g<1>0", BODY),
    "commas": written(RECORDS, "{!r},{},{},{},{}\n"),
    "complex": written(RECORDS, "({!r},0.0) {} {} {} {}\n"),
    "complex with noise": written(RECORDS, " ( {!r} , -1.0D-17 ) {} {} {} {}\n"),
    "some complex": with_line(5, f"({RECORDS[0][0]!r},0) 1 1 1 1"),
    "every permutation": written(every_permutation()),
    "backwards": written(RECORDS[::-1]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(read, name):
    assert_water(read(SPELLINGS[name]))


def test_orbital_energies_are_kept_apart(read):
    water = read(TEXT + ENERGY_LINES)
    assert_water(water)
    np.testing.assert_allclose(water.orbital_energies, 0.1 * np.arange(1, 8))


def test_repeats_may_differ_by_rounding(read):
    water = read(TEXT + f"{RECORDS[1][0]:.6f} 1 1 1 2\n")
    np.testing.assert_allclose(water.two_electron, load("h2o_sto3g").two_electron, atol=1e-6)


def test_a_missing_core_energy_is_zero_and_warned_of(read):
    with pytest.warns(UserWarning, match="no core energy"):
        assert read(written(RECORDS[:-1])).core_energy == 0


def test_another_state_symmetry_is_warned_of(read):
    with pytest.warns(UserWarning, match="ISYM=2"):
        assert_water(read(TEXT.replace("ISYM=1", "ISYM=2")))


def test_a_model_may_leave_out_zero_diagonals(read):
    hubbard = read("&FCI NORB=2,NELEC=2/\n4 1 1 1 1\n4 2 2 2 2\n-1 2 1 0 0\n0 0 0 0 0\n")
    np.testing.assert_array_equal(hubbard.one_electron, [[0, -1], [-1, 0]])


@pytest.mark.parametrize(
    ("labels", "irreps"),
    [("2*1,3,\n1 2,1,3", [1, 1, 3, 1, 2, 1, 3]), ("0,0,3,0,2,0,3", [0, 0, 3, 0, 2, 0, 3])],
)
def test_symmetry_labels(read, labels, irreps):
    assert read(f"&FCI NORB=7,NELEC=10,ORBSYM={labels}/\n{BODY}").irreps == irreps


@pytest.mark.parametrize("labels", ["1,1,3", "999999999999*1", "A1,A1,B2,A1,B1,A1,B2"])
def test_unusable_symmetry_labels_are_warned_of(read, labels):
    with pytest.warns(UserWarning, match="does not label 7 orbitals"):
        assert read(f"&FCI NORB=7,NELEC=10,ORBSYM={labels}/\n{BODY}").irreps is None


def test_an_odd_electron_is_alpha_unless_the_header_says_otherwise(read):
    assert read(f"&FCI NORB=7,NELEC=9/\n{BODY}").spin == 1
    assert read(f"&FCI NORB=7,NELEC=9,MS2=-3/\n{BODY}").spin == -3


def test_unrestricted_records_land_in_their_places(read):
    text = text_of(path_of("hydroxyl_uhf"))
    hydroxyl, sections = read(text), text.partition("/\n")[2].split("0.0 0 0 0 0\n")
    tables = [np.loadtxt(section.splitlines(), ndmin=2).T for section in sections]
    for (values, *indices), (left, right) in zip(tables, [(0, 0), (11, 11), (0, 11)], strict=False):
        p, q, r, s = np.array(indices, int) - 1 + np.array([[left], [left], [right], [right]])
        np.testing.assert_array_equal(hydroxyl.repulsion(s, r, p, q), values)
        assert not hydroxyl.repulsion(p, (q + 11) % 22, r, s).any()
    for h, (values, p, q, _, _) in zip(hydroxyl.one_electron, tables[3:5], strict=True):
        np.testing.assert_array_equal(h[q.astype(int) - 1, p.astype(int) - 1], values)
    assert hydroxyl.core_energy == tables[5][0, 0]


def test_an_unrestricted_file_needs_all_its_sections(read):
    sections = text_of(path_of("hydroxyl_uhf")).split("0.0 0 0 0 0\n")
    for kept in ([0], [0, 1, 2], [0, 1, 2, 3, 4], [0, 2, 3, 4, 5], [0, 1, 2, 3, 5]):
        with pytest.raises(tw.InvalidError, match=r"truncated|out of place|contradicts"):
            read("0.0 0 0 0 0\n".join(sections[n] for n in kept))


def test_the_compiled_parser_rounds_as_python_does():
    from tilewise.chem.fcidump.compiled import parse_plain

    rng = np.random.default_rng(0)
    numbers = rng.normal(size=4000) * 10.0 ** rng.integers(-30, 12, 4000)
    texts = [f"{x:{style}}" for x in numbers for style in (".16e", "+.15E", ".17g", ".6f")]
    values, indices = parse_plain("".join(f"{text} 1 20\t300 4\n" for text in texts))
    assert values.tolist() == list(map(float, texts))
    assert (indices.T == [1, 20, 300, 4]).all()
    for line in ("1e 1 1 1 1", ". 1 1 1 1", "1 1 1 1 1 1", "1 1 1 1\n1", "1e-99 1 1 1 1", "1" * 30):
        assert parse_plain(f"{line}           \n") is None


END = len(LINES)
FAULTS = [
    ("", "is empty"),
    ("3\nwater\nO 0 0 0\n", "line 1: not an FCIDUMP file"),
    (b"BZh91AY&SY", "bzip2"),
    (bytes(range(256)) * 9, "not an FCIDUMP file"),
    (HEADER.replace("&END", "") + BODY, "line 1: .*no closing"),
    (HEADER, "line 4: .*no integrals"),
    (TEXT.replace("NORB", "NMO"), "line 1: .*does not give NORB"),
    (TEXT.replace("NELEC=10,", ""), "line 1: .*does not give NELEC"),
    (TEXT.replace("NORB=   7", "NORB=7.5"), "line 1: .*not one whole number"),
    (TEXT.replace("NORB=   7", "NORB=-7"), "line 1: .*at least 1"),
    (TEXT.replace("NORB=   7", "NORB=8"), f"line {END}: .*orbital 8"),
    (TEXT.replace("ISYM=1", "NORB=8"), "line 3: .*contradicts the NORB on line 1"),
    (TEXT.replace("NELEC=10", "NELEC=16"), "line 1: .*from 1 to 14"),
    (TEXT.replace("NELEC=10", "NELEC=9"), "line 1: .*MS2=0.* impossible for 9"),
    (TEXT.replace("MS2=0", "MS2=6"), "line 1: .*impossible for 10"),
    (TEXT.replace("ISYM=1", "IUHF=1"), r"line \d+: .*out of place: with IUHF=1"),
    (TEXT.replace("ISYM=1", "uhf=.true."), "line 3: .*spin orbitals"),
    (TEXT.replace("ISYM=1", "TREL=T"), "line 3: .*relativistic"),
    (TEXT.replace("ISYM=1", "SYMLZ=5*0,1,-1"), "line 3: .*complex"),
    (with_line(90, "0.5 8 1 1 1"), "line 90: .*out of range: NORB is 7"),
    (with_line(90, "0.5 1 -1 1 1"), "line 90: .*out of range"),
    (with_line(90, "0.5 1 1 1 " + "9" * 30), "line 90: expected a value and four"),
    (with_line(90, "0.5 0 0 1 1"), "line 90: .*misplaced index 0"),
    (with_line(90, "0.5 1 1 1 0"), "line 90: .*misplaced index 0"),
    (with_line(90, "NaN 7 7 7 7"), "line 90: .*not a finite number"),
    (with_line(90, "\n\n! note\n1D999 7 7 7 7"), "line 93: .*not a finite number"),
    (with_line(90, "1e300 7 7 7 7"), "line 90: .*too large a value"),
    (bytes(1_200_000), "line 1: the line is longer"),
    (with_line(90, "******** 7 7 7 7"), "line 90: expected a value and four"),
    (with_line(90, "0.5 7 7 7"), "line 90: expected a value and four"),
    (with_line(90, "0.5 7 7 7 1.5"), "line 90: expected a value and four"),
    (with_line(90, "0,5 7 7 7 7"), "line 90: .*decimal comma"),
    (with_line(90, "(0.5,0.01) 7 7 7 7"), "line 90: .*imaginary part"),
    (with_line(90, "(0.5,nan) 7 7 7 7"), "line 90: .*imaginary part"),
    (with_line(90, "0.5 1 1 1 2"), "line 90: .*contradicts the value -0.41665"),
    (with_line(6, "0.0 1 1 1 2") + LINES[5], f"line {END + 1}: .*contradicts the value 0 "),
    (TEXT + "1.0 0 0 0 0\n", f"line {END + 1}: .*contradicts"),
    (TEXT + TEXT, f"line {END + 1}: .*one header"),
    (TEXT + "0" * 600_000, f"line {END + 1}: the line is longer"),
    (with_line(90, "1" * 60_000 + "x 1 1 1 1"), "line 90: expected a value and four"),
    (with_line(90, "1," + "1" * 60_000), "line 90: expected a value and four"),
    (TEXT[:-5], f"line {END}: the file is truncated"),
    (written(RECORDS[:-1]) + ENERGY_LINES[:24], "energy of orbital 3: it is truncated"),
    (written(r for r in RECORDS if not r[3]), "any two-electron integrals"),
    (SPELLINGS["gzip"][:1500], r"line \d\d+: the gzip stream ends early"),
    (SPELLINGS["gzip"][:-1], "the gzip stream ends early"),
    (SPELLINGS["gzip"][:-8] + bytes(8), "the gzip stream is damaged"),
]


@pytest.mark.parametrize(("content", "message"), FAULTS, ids=[message for _, message in FAULTS])
@pytest.mark.filterwarnings("ignore:.*ORBSYM")
def test_faults_name_the_line_and_the_cause(read, content, message):
    with pytest.raises(tw.FileError, match=f"FCIDUMP: .*{message}"):
        read(content)


@pytest.mark.parametrize("core_first", [False, True])
def test_a_file_cut_anywhere_is_refused(tmp_path, core_first):
    one_electron = [r for r in RECORDS[:-1] if not r[3]]
    two_electron = [r for r in RECORDS if r[3]]
    text = written([RECORDS[-1], *one_electron, *two_electron] if core_first else RECORDS).rstrip()
    line_ends = [match.end() for match in re.finditer("\n", text)]
    without_core = () if core_first else (line_ends[-1] - 1, line_ends[-1])
    path = tmp_path / "cut"
    for end in {*line_ends, *range(150), *range(len(text) - 150, len(text))} - {*without_core}:
        path.write_text(text[:end])
        with pytest.raises(tw.InvalidError):
            read_fcidump(path)


def test_unreadable_paths(tmp_path):
    for path, message in [(tmp_path / "absent", "No such file"), (tmp_path, "cannot read")]:
        with pytest.raises(tw.InvalidError, match=message):
            read_fcidump(path)
    with pytest.raises(tw.InvalidError, match="path"):
        read_fcidump(0)


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_huge_header_is_refused_before_anything_is_allocated(read):
    def refuse():
        with pytest.raises(tw.TooLargeError, match="line 1: NORB=1000000 is past the limit"):
            read("&FCI NORB=1000000,NELEC=10,ORBSYM=1000000*1/\n" + BODY)

    assert peak_bytes(refuse) < 2 << 20


def test_endless_text_is_refused(tmp_path):
    path = tmp_path / "FCIDUMP"
    path.write_bytes(SPELLINGS["gzip"] + gzip.compress(b"\n" * 2**20) * 1000)
    with pytest.raises(tw.TooLargeError, match="17,391,872 characters, the limit for NORB=7"):
        read_fcidump(path)


def test_memory_does_not_grow_with_the_file(tmp_path):
    lines = text_of(EXAMPLES / "n2_ccpvdz.fcidump.gz").splitlines(keepends=True)
    path = tmp_path / "repeated"
    path.write_text("".join(lines[:4] + lines[4:] * 30))
    with warnings.catch_warnings(action="error"):
        assert peak_bytes(lambda: read_fcidump(path)) < path.stat().st_size / 2


def test_a_hamiltonian_checks_its_arrays():
    with pytest.raises(tw.InvalidError, match=r"two_electron .* shape \(6,\)"):
        Hamiltonian(2, np.eye(2), np.zeros((2, 2, 2, 2)))
    with pytest.raises(tw.InvalidError, match="not finite"):
        Hamiltonian(2, np.eye(2), np.full(6, np.nan))
    with pytest.raises(tw.InvalidError, match="no closed shell"):
        Hamiltonian(3, np.eye(2), np.zeros(6))
    with pytest.raises(tw.InvalidError, match="core_energy"):
        Hamiltonian(2, np.eye(2), np.zeros(6), np.nan)
    with pytest.raises(tw.InvalidError, match="NumPy array, not list"):
        Hamiltonian(2, [[1.0], [1.0, 2.0]], np.zeros(6))


def test_repulsion_checks_its_orbitals():
    water = load("h2o_sto3g")
    assert water.repulsion(0, 0, [0, 7], [0, 7]).tolist() == [RECORDS[0][0]] * 2
    for bad in (-1, 14, 0.0, True, [0, 1, 2]):
        with pytest.raises(tw.InvalidError, match="spin orbitals"):
            water.repulsion(0, 0, [0, 1], bad)

"""AIGER and genlib as they are really written, and as they get damaged."""

import gzip
from dataclasses import astuple

import numpy as np
import pytest

import tilewise as tw
from support.logic_cases import ascii_aiger, binary_aiger, random_circuit, random_library
from support.mutations import damaged
from support.scale import SCALE
from tilewise import logic
from tilewise.logic.mapping import genlib

SYMBOLS = "i0 a\no1 out[1]\nc\nany text\n"
CIRCUIT = random_circuit(np.random.default_rng(0), 70, 150, 40)
LIBRARY = random_library(np.random.default_rng(0))[0]
PINS = "PIN * UNKNOWN 1 999 1 0 1 0\n"
SAVED = {
    "crlf": lambda data: data.replace(b"\n", b"\r\n"),
    "cr": lambda data: data.replace(b"\n", b"\r"),
    "bom": lambda data: b"\xef\xbb\xbf" + data,
    "utf16": lambda data: data.decode().encode("utf-16"),
    "utf16 without a mark": lambda data: data.decode().encode("utf-16-be"),
    "utf32": lambda data: data.decode().encode("utf-32"),
    "blanks": lambda data: b"\n " + data.replace(b"\n", b" \t\n\n  "),
    "tabs": lambda data: data.replace(b" ", b"\t"),
    "unended": bytes.rstrip,
    "gzip": gzip.compress,
}


@pytest.fixture
def circuit(tmp_path):
    def read(data):
        (tmp_path / "c").write_bytes(data)
        found = logic.read_aiger(tmp_path / "c")
        arrays = (found.levels, found.fanins, found.outputs)
        return (
            *(array.tolist() for array in arrays),
            found.input_names,
            found.output_names,
            found.latches,
        )

    return read


@pytest.fixture
def library(tmp_path):
    def read(data):
        (tmp_path / "l").write_bytes(data if isinstance(data, bytes) else data.encode())
        return logic.read_genlib(tmp_path / "l")

    return read


@pytest.mark.parametrize("saved", SAVED)
def test_however_it_was_saved(circuit, library, saved):
    for symbols in ("", SYMBOLS):
        expected = circuit(binary_aiger(*CIRCUIT, symbols))
        assert circuit(SAVED[saved](ascii_aiger(*CIRCUIT, symbols))) == expected
    assert library(SAVED[saved](LIBRARY.encode())) == library(LIBRARY)


@pytest.mark.parametrize("saved", SAVED)
def test_latches_keep_their_initial_values_and_names(circuit, saved):
    expected = circuit(b"aig 6 1 4 1 1\n12 1\n5 6\n4 0\n1\n8\n\x08\x02l1 q\n")
    assert expected[2:] == ([8, 12, 5, 4, 1], {2: "q"}, {}, (1, 2, 0, 0))
    text = b"aag 9 1 4 1 1\n2\n4 18 1\n16 5 16\n8 4 0\n10 1\n8\n18 4 2\nl1 q\n"
    assert circuit(SAVED[saved](text)) == expected


def test_a_library_may_close_with_an_end_line(library):
    for end in (".end", ".END\n\n", ".end\nwritten on a Monday\n"):
        assert library(f"{LIBRARY}\n{end}") == library(LIBRARY)
    with pytest.raises(tw.FileError, match=r"line 3: a gate follows '\.end'"):
        library(f"GATE a 1 O=!a; {PINS}.end\nGATE b 1 O=a; {PINS}")


def test_ascii_variables_may_be_sparse_and_in_any_order(circuit):
    found = circuit(b"aag 90 2 0 1 2\n100\n4\n9\n8 61 100\n60 101 4\n")
    assert found[:3] == ([0, 3, 4, 5], [[3, 4], [2, 7]], [9])


def test_later_headers_and_extensions(circuit):
    expected = circuit(b"aig 3 2 0 2 1\n6\n7\n\x02\x02o1 bad\n")
    assert circuit(b"aig 3 2 0 1 1 1 0 0 0\n6\n7\n\x02\x02b0 bad\ncn\0\0\0\x04top\0") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "ends too soon; expected an AIGER header"),
        (b".model top\n", "line 1: expected an AIGER header.*'.model top'"),
        (b"aig2 3 2 0 1 1\n", "without -c"),
        (b"aag 3 2 0 1\n", "expected an AIGER header"),
        (b"aag 1 0 1 1 0\n2\n2\n", "line 2: expected latch 1 of 1, as 2 numbers and perhaps"),
        (b"aag 1 0 1 1 0\n2 3 3\n2\n", "latch 0 starts as 3"),
        (b"aig 1 0 1 1 0\n4\n2\n", "next value of latch 0 is the literal 4"),
        (b"aag 2 1 1 0 0\n2\n2 3\n", "literal 2 is defined twice"),
        (b"\xef\xbb\xbfaig 3 2 0 1 1\n6\n\x02\x02", "copied as text"),
        (b"aag 1 1 0 0 0 0 1\n2\n2\n", "constraints"),
        (b"aag 2 2 0 1 1\n2\n4\n6\n6 2 4\n", r"M = 2, but I \+ L \+ A = 3"),
        (b"aig 4 2 0 1 1\n6\n\x02\x02", "M = 4"),
        (b"aag 3 2 0 1 1\n2\n4\n6\n", "ends too soon; expected AND gate 1 of 1"),
        (b"aag 3 2 0 1 1\n2\n4\n6\n6 2\n", "line 5: expected AND gate 1 of 1, as 3 numbers"),
        (b"aag 3 2 0 1 1\n2\n-4\n6\n6 2 4\n", "line 3: expected input 2 of 2"),
        (b"aag 4 2 0 1 1\n2\n4\n6\n6 2 4\n8 2 5\n", "line 6: expected a name"),
        (b"aag 3 2 0 1 1\n2\n5\n6\n6 2 4\n", "is named 5; it must be even"),
        (b"aag 3 2 0 1 1\n2\n4\n4\n4 2 2\n", "literal 4 is defined twice"),
        (b"aag 4 2 0 1 1\n2\n4\n6\n6 2 9\n", "literal 9 is used but not defined"),
        (b"aag 3 2 0 1 1\n2\n4\n8\n6 2 4\n", "output 0 is the literal 8"),
        (b"aag 3 1 0 1 2\n2\n2\n4 2 6\n6 2 5\n", "depends on itself"),
        (b"aag 1 1 0 0 0\n2\ni1 a\n", "line 3: expected one name each"),
        (b"aag 1 1 0 0 0\n2\ni0 a\ni0 b\n", "line 4: expected one name each"),
        (b"aag 9000000 0 0 0 9000000\n", "ends too soon"),
        (b"aig 3 2 0 1 1\n6\n\x02", "ends within AND gate 1 of 1"),
        (b"aig 3 2 0 1 1\n6\n\x00\x02", "AND gate 1 is damaged"),
        (b"aig 3 2 0 1 1\n6\n\x02\x05", "AND gate 1 is damaged"),
        (b"aig 3 2 0 1 1\n6\n\x82\x80\x80\x80\x80\x80\x00\x02", "too long"),
        (b"aig 3 2 0 1 1\r\n6\r\n\x02\x02", "copied as text"),
        (
            gzip.compress(b"aag 0 0 0 0 0\n", mtime=0)[:-6],
            "cannot read .*the gzip stream ends early",
        ),
    ],
)
def test_bad_circuits(circuit, data, message):
    with pytest.raises(tw.InvalidError, match=message):
        circuit(data)


@pytest.mark.parametrize(
    "header",
    ["aig 1000000000 1000000000 0 0 0", "aag 1000000002 2 0 1 1000000000", "aig 0 0 0 99999999 0"],
)
def test_a_header_past_the_limits_is_refused(circuit, header):
    with pytest.raises(tw.TooLargeError, match="over the limit"):
        circuit(f"{header}\n".encode())


def test_files_past_the_limits_are_refused(library, monkeypatch):
    with pytest.raises(tw.TooLargeError, match="more than 16 MiB"):
        library(gzip.compress(b" " * 2**20) * 1000)
    monkeypatch.setattr(genlib, "MAX_CELLS", 2)
    with pytest.raises(tw.TooLargeError, match="more than 2 cells"):
        library("".join(f"GATE g{k} 1 O=!a; {PINS}" for k in range(3)))


@pytest.mark.parametrize(
    ("formula", "function"),
    [
        ("a*b+c", lambda a, b, c: (a and b) or c),
        ("a + b c", lambda a, b, c: a or (b and c)),
        ("(a)(b)!c", lambda a, b, c: a and b and not c),
        ("a' b + (b&c)'", lambda a, b, c: (not a and b) or not (b and c)),
        ("!a*!!b | ~(c)", lambda a, b, c: (not a and b) or not c),
        ("a ^ b*c + a*b", lambda a, b, c: a != (b and c) or (a and b)),
        ("a*CONST1 +\n b*c*!CONST0 # or nothing\n", lambda a, b, c: a or (b and c)),
        pytest.param("(" * 5000 + "a*b*c" + ")" * 5000, lambda a, b, c: a and b and c, id="deep"),
    ],
)
def test_formulas(library, formula, function):
    (cell,) = library(f"GATE g 1 O = {formula} ; {PINS}").cells
    rows = (function(row & 1, row >> 1 & 1, row >> 2 & 1) for row in range(64))
    assert cell.function == sum(bool(value) << row for row, value in enumerate(rows))


def test_pins_keep_their_own_delays_in_any_order(library):
    (cell,) = library(
        'gate "and:1" 1e1 Y[0]=A.1*!B;pin B inv 1 999 .5 0 2. 0 PIN A.1 NONINV 1 999 3 9 4 9\n'
        "PIN B INV 1 999 0.75 0 1 0"
    ).cells
    assert (cell.name, cell.area, cell.output) == (
        '"and:1"',
        10.0,
        "Y[0]",
    ) and cell.function & 15 == 0b0100
    assert tuple(map(astuple, cell.pins)) == (
        ("B", logic.NEGATIVE, 0.75, 2.0),
        ("A.1", logic.POSITIVE, 3.0, 4.0),
    )


def test_cells_that_cannot_be_used_are_passed_over(library):
    found = library(
        f"GATE inv 1 O=!a; {PINS} GATE inv 1 O=!a; {PINS}"
        f"LATCH dff 9 Q=D; {PINS} SEQ Q ANY RISING_EDGE CONTROL CK 1 999 1 0 1 0 CONSTRAINT D 1 1\n"
        f"GATE half 5 S=a^b; {PINS} GATE half 5 C=a*b; {PINS} GATE big 9 O=a b c d e f g; {PINS}"
    )
    assert [cell.name for cell in found.cells] == ["inv"]
    assert found.ignored == ("dff", "half", "big")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "holds no GATE"),
        (f"\nGATE g\0 1 O=a; {PINS}", "line 2: a genlib file is text"),
        ("library (x) {", "line 1: expected GATE, not 'library'"),
        (f"\nGATE g 1,5 O=a; {PINS}", "line 2: expected the area of gate 'g'.*'1,5'"),
        (f"GATE g nan O=a; {PINS}", "expected the area"),
        (f"GATE g -1 O=a; {PINS}", "must be from 0"),
        (f"GATE g 1 O=a {PINS} GATE h 1 O=a;", "semicolon"),
        *(
            (f"GATE g 1 O={formula}; {PINS}", "malformed")
            for formula in ("", "a+", "*a", "(a", "a)", "a)(b", "a)+(b", "()", "a!", "a=b", "a+'")
        ),
        ("GATE g 1 O=a*b;\nPIN a INV 1 999 1 0 1 0", "line 1: .*no PIN line for its input 'b'"),
        (f"GATE g 1 O=a; {PINS} PIN x INV 1 999 1 0 1 0", "PIN 'x' that its function lacks"),
        (f"GATE g 1 a=!a; {PINS}", "both output and input"),
        ("GATE g 1 O=a;\nPIN a UP 1 999 1 0 1 0", "line 2: .*INV, NONINV or UNKNOWN"),
        ("GATE g 1 O=a; PIN a INV 1 999 1 0 1", "ends where the fall fanout delay"),
        ("GATE g 1 O=a; PIN a INV 1 999 1e999 0 1 0", "rise block delay .* must be from 0"),
        ("GATE g 1 O=a; PIN a INV 1 999 1 0 1 0 0", "expected PIN or GATE, not '0'"),
        (f"GATE g 1 O=a; {PINS}GATE g 1 O=!a; {PINS}", "line 2: gate 'g' is defined twice"),
    ],
)
def test_bad_libraries(library, text, message):
    with pytest.raises(tw.InvalidError, match=message):
        library(text)


@pytest.mark.filterwarnings("ignore:.*of the circuit's names")
def test_damage_gives_a_result_or_an_error_of_ours(tmp_path):
    rng, outcomes = np.random.default_rng(1), set()
    small = random_circuit(rng, 4, 12, 3)
    for _ in range(300 * SCALE):
        files = [(ascii_aiger, binary_aiger)[rng.integers(2)](*small, SYMBOLS), LIBRARY.encode()]
        which = rng.integers(2)
        files[which] = damaged(rng, files[which])
        (tmp_path / "c").write_bytes(files[0])
        (tmp_path / "l").write_bytes(files[1])
        try:
            read = logic.read_aiger(tmp_path / "c"), logic.read_genlib(tmp_path / "l")
            logic.map_circuit(*read).write_blif(tmp_path / "out")
            outcomes.add(None)
        except tw.Error as error:
            outcomes.add(type(error))
    assert (
        {None, tw.FileError} <= outcomes <= {None, tw.FileError, tw.InvalidError, tw.TooLargeError}
    )

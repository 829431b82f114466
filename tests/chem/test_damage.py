"""A damaged FCIDUMP file gives finite energies, or status 2 and one message."""

import json
import math

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import WATER, path_of, text_of
from support.mutations import damaged, pick
from support.scale import SCALE
from tilewise import chem
from tilewise.chem.fcidump import reader
from tilewise.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

UNRESTRICTED = b"""&FCI NORB=2,NELEC=2,MS2=0,ORBSYM=1,5,IUHF=1/
""" + b"0.0 0 0 0 0\n".join(
    [b".67 1 1 1 1\n.18 2 1 2 1\n.66 2 2 1 1\n.66 1 1 2 2\n.69 2 2 2 2\n"] * 3
    + [b"-1.25 1 1 0 0\n-.47 2 2 0 0\n"] * 2
    + [b".71 0 0 0 0\n"]
)


def outcome(path):
    try:
        found = chem.read_fcidump(path)
    except tw.Error as error:
        return str(error)
    return found.core_energy, found.one_electron.tolist(), found.two_electron.tolist()


def test_both_parsers_give_the_same_integrals_or_the_same_message(tmp_path, monkeypatch):
    rng, path, kinds = np.random.default_rng(0), tmp_path / "FCIDUMP", set()
    for _ in range(100 * SCALE):
        path.write_bytes(damaged(rng, pick(rng, (text_of(WATER).encode(), UNRESTRICTED))))
        plain = outcome(path)
        with monkeypatch.context() as patch:
            patch.setattr(reader, "_LARGE", 0)
            assert outcome(path) == plain
        kinds.add(type(plain))
    assert kinds == {str, tuple}


def test_the_command(tmp_path, capsys):
    rng, path, statuses = np.random.default_rng(1), tmp_path / "FCIDUMP", set()
    for _ in range(40 * SCALE):
        path.write_bytes(damaged(rng, pick(rng, (text_of(path_of("h2")).encode(), UNRESTRICTED))))
        options = pick(rng, ([], ["--triples"], ["--occupied", "1"], ["--roots", "1"]))
        status = main(["ccsd", str(path), "--json", "--max-iterations", "12", *options])
        out, err = capsys.readouterr()
        assert (err.count("tilewise: error: "), not out) == (status == 2, status == 2)
        if out:
            found = json.loads(out)
            assert math.isfinite(found["e_total"] + sum(found["excitations"]))
        statuses.add(status)
    assert {0, 2} <= statuses <= {0, 1, 2}

"""A run that is stopped goes on from its file, and only from a file of its own."""

from dataclasses import replace

import numpy as np
import pytest

import tilewise as tw
from chem.molecules import DATA, ENERGIES, assert_energies, load
from support.mutations import pick
from support.scale import SCALE
from tilewise import chem

NAME = "water_stretched"


class Killed(Exception):
    pass


def run(path, stop=lambda event: False, hamiltonian=None, **options):
    events = []

    def progress(event):
        events.append(event)
        if stop(event):
            raise Killed

    options = {"triples": True, "frozen": 1, "checkpoint": path, "progress": progress} | options
    return chem.ccsd(hamiltonian or load(NAME), **options), events


def iterations(events):
    return [event.number for event in events if isinstance(event, chem.Iteration)]


def test_resuming_the_iterations_and_then_the_triples(tmp_path, tuned_device, monkeypatch):
    monkeypatch.setattr(chem.triples.slices, "tile_edge", lambda *_: 1)
    monkeypatch.setattr(chem.triples.slices, "_LEAST_REPORTED", 0)  # as if the slices were large
    path = tmp_path / "cc.h5"
    path.touch()  # as mktemp leaves it
    with pytest.raises(Killed):
        run(path, lambda event: getattr(event, "number", 0) == 5)
    with pytest.raises(Killed):
        run(path, lambda event: getattr(event, "done", 0) > 6, device=tuned_device)
    result, events = run(path, device=tuned_device)
    assert_energies(result, ENERGIES[NAME])
    assert events[1].iterations == result.iterations > 5 and 6 < events[1].slices < 16
    assert not iterations(events) and events[2].done == events[1].slices

    # Slices of another size cannot be added to these.
    monkeypatch.undo()
    assert_energies(run(path)[0], ENERGIES[NAME])


def test_version_1_still_resumes(tmp_path, monkeypatch):
    """The file was left by a run that stopped within (T), and must never be written again."""
    monkeypatch.setattr(chem.triples.slices, "tile_edge", lambda *_: 1)
    (path := tmp_path / "cc.h5").write_bytes((DATA / "checkpoint1.h5").read_bytes())
    result, events = run(path)
    assert events[1].slices == 7 and not iterations(events)
    assert_energies(result, ENERGIES[NAME])


def test_altered_entries_are_refused(tmp_path):
    rng, path, whole = (
        np.random.default_rng(0),
        tmp_path / "cc.h5",
        tw.load(DATA / "checkpoint1.h5"),
    )
    for _ in range(6 * SCALE):
        saved = dict(whole)
        old = saved.pop(name := pick(rng, list(whole)))
        others = [tw.Array(), tw.ones(3), old.astype("complex128"), tw.full(old.shape, np.nan)]
        if name != "orbitals" and rng.random() < 0.8:
            saved[name] = pick(rng, others)
        tw.save(path, saved)
        with pytest.raises(tw.FileError, match="checkpoint"):
            run(path)
    tw.save(path, whole | {"ccsd_checkpoint": tw.asarray(2)})
    with pytest.raises(tw.FileError, match=r"version 2.*a newer release"):
        run(path)


def test_a_run_that_gave_up_or_was_looser_goes_on(tmp_path):
    path = tmp_path / "cc.h5"
    assert not run(path, max_iterations=3, strict=False)[0].converged
    loose, events = run(path, tolerance=1e-4)
    assert iterations(events)[0] == 4
    result, events = run(path)
    assert iterations(events)[0] == loose.iterations + 1
    assert_energies(result, ENERGIES[NAME])


def test_amplitudes_over_other_orbitals_are_only_a_guess(tmp_path):
    path = tmp_path / "cc.h5"
    run(path)
    saved = tw.load(path)
    saved["orbitals"]["p,q"] *= -1
    saved["t1"]["i,a"] *= -1
    tw.save(path, saved)
    result, events = run(path)
    assert iterations(events)
    assert_energies(result, ENERGIES[NAME])


def test_other_files_are_refused_and_kept(tmp_path):
    path, water = tmp_path / "cc.h5", load(NAME)
    run(path, max_iterations=1, strict=False)
    before, integrals = path.read_bytes(), water.two_electron.copy()
    integrals[-1] += 1e-9
    for changes, message in [
        ({"hamiltonian": replace(water, two_electron=integrals)}, "from other integrals"),
        ({"hamiltonian": load("neon")}, "from other integrals"),
        ({"frozen": 0}, "frozen core"),
    ]:
        with pytest.raises(tw.InvalidError, match=message):
            run(path, **changes)
    assert path.read_bytes() == before

    with pytest.raises(tw.InvalidError, match="there is no directory"):
        run(tmp_path / "absent" / "cc.h5")
    tw.save(path, {"t1": tw.ones(3)})
    with pytest.raises(tw.InvalidError, match="not a checkpoint"):
        run(path)
    path.write_text("my thesis")
    with pytest.raises(tw.Error):
        run(path)
    assert path.read_text() == "my thesis"

"""Random numbers with no seed differ by call and by worker, and repeat from run to run."""

import subprocess
import sys

import numpy as np
import pytest

import tilewise as tw
from tilewise.api import uniform

PROGRAM = """
import multiprocessing, os
import tilewise as tw


def draw():
    print(float(tw.random((), device="reference")), flush=True)


def fork_twice():
    for _ in range(2):
        if not (child := os.fork()):
            draw()
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    fork_twice()  # before the module that draws is loaded
    draw()
    fork_twice()
    for method in ("fork", "spawn") * 2:
        worker = multiprocessing.get_context(method).Process(target=draw)
        worker.start()
        worker.join()
    draw()
"""


def test_calls_differ_from_each_other_and_from_seeded_ones():
    draws = [tw.random(50), tw.random(50), tw.random(50, 0), tw.random(50, 1)]
    draws += [draw(size=50) for draw in (tw.random.uniform, tw.random.normal) * 2]
    values = np.concatenate([draw.to_numpy() for draw in draws])
    assert len(np.unique(values)) == len(values)
    assert np.array_equal(draws[2].to_numpy(), np.random.default_rng(0).random(50))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_workers_differ_and_a_run_repeats(tmp_path):
    (script := tmp_path / "draws.py").write_text(PROGRAM)
    first, second = (subprocess.check_output([sys.executable, script]).split() for _ in range(2))
    assert first == second and len(set(first)) == 10


def test_a_rank_that_drew_less_catches_up(monkeypatch):
    ahead = [uniform.fresh_seed(None) for _ in range(5)]
    monkeypatch.setattr(uniform, "_draws", iter(range(9)))
    with monkeypatch.context() as ranks:
        ranks.setattr(uniform, "from_everyone", lambda _, own: [own, (own[0], 3)])
        assert uniform.fresh_seed(None) == ahead[3]
    assert uniform.fresh_seed(None) == ahead[4]

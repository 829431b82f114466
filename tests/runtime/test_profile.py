"""What a profile records, prints and exports."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewise as tw
from tilewise.runtime import roof
from tilewise.runtime.evaluate import runners
from tilewise.runtime.recording import open_recorders

pytestmark = pytest.mark.usefixtures("plain_options")


def three_statements(device):
    A, B, C = tw.ones((4, 5), device=device), tw.ones((5, 6), device=device), tw.Array()
    with tw.profile() as p:
        for _ in range(2):
            C["i,j"] = A["i,k"] * B["k,j"]
        assert (C["i,j"] - C["i,j"] / 5).sum() == 96
    return p


def test_flops_bytes_and_times_are_recorded(device):
    first, second, total = three_statements(device).statements
    assert (first.text, first.flops, first.bytes) == (
        'result["i,j"] = x1["i,k"] * x2["k,j"]',
        240,
        8 * 74,
    )
    assert total.text == '(x1["i,j"] - x2["i,j"] / c).sum()'
    assert first.where == second.where != total.where and first.where.startswith("test_profile.py:")
    (kernel,) = second.kernels
    assert kernel.device == device and kernel.seconds > 0 and kernel.start > first.kernels[0].start


def test_the_table_adds_up_repeats_and_gives_the_share_of_the_roof(monkeypatch):
    p = three_statements("reference")
    for statement in p.statements:
        statement.kernels[0].seconds = 1e-7
    monkeypatch.setattr(roof, "flop_rate", lambda *_: 4.8e9)
    monkeypatch.setattr(roof, "byte_rate", lambda *_: 1e12)
    heading, product, kernel, *_, total, _ = (line.split() for line in str(p).splitlines())
    assert (heading[0], product[0], product[3:6]) == ("calls", "2", ["2.4", "5.9", "50%"])
    assert kernel[-4:] == ["numpy", "contract", "on", "reference"] and total[0] == "3"
    assert len(p.table(kernels=False, roof=False).splitlines()) == 5
    assert "of roof" not in p.table(roof=False)


def test_the_roof_is_measured(tuned_device, monkeypatch):
    monkeypatch.setattr(roof, "_EDGES", (32,))
    monkeypatch.setattr(roof, "_COPY_BYTES", 1 << 16)
    try:
        assert all("%" in row for row in str(three_statements(tuned_device)).splitlines()[1:-1])
    finally:
        roof.flop_rate.cache_clear()
        roof.byte_rate.cache_clear()


def test_the_trace_has_a_track_for_each_thread_and_stream(queued_device, tmp_path):
    with tw.options(streams=2):
        p = three_statements(queued_device)
    p.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = [(tracks[event["tid"]].split()[0], event) for event in events if event["ph"] == "X"]
    assert [track for track, _ in spans] == ["thread", f"{queued_device},"] * 3
    assert all(event["dur"] > 0 for _, event in spans) and spans[1][1]["args"]["flops"] == 240
    with pytest.raises(tw.InvalidError, match="cannot write"):
        p.export_chrome_trace(tmp_path / "absent" / "trace.json")


def test_profiles_nest_end_with_their_block_and_see_one_thread():
    A = tw.asarray(np.eye(4), tiles=2, sparse=True, device="reference")
    A.copy()
    planned = runners.insertions
    with pytest.raises(KeyError), tw.profile() as outer, ThreadPoolExecutor(1) as pool:
        with tw.profile() as inner:
            A.copy()
        pool.submit(A.copy).result()
        assert runners.insertions == planned
        A.truncate(0.5)
        raise KeyError
    A.copy()
    assert len(inner.statements) == 1 and not open_recorders
    assert outer.statements[1].text == "measuring tiles"


def test_an_empty_profile_prints():
    with tw.profile() as p:
        pass
    _, total, rest = str(p).splitlines()
    assert total.split() == ["0", "0.000", "0.000", "total"]
    assert rest.endswith("outside statements") and str(p).endswith(rest)

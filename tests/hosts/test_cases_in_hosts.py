"""Every stored case, and every model in ../shared, through both ways into a native host."""

import pytest

from helpers import ROOT, SHARED, assert_close, load_arrays, shared_cases
from native_hosts import REPORT, both_ways, host, needs_hosts

pytestmark = [needs_hosts, pytest.mark.slow]

MODELS = sorted(path.parent for path in SHARED.glob("models/*/model.onnx"))
FAULTS = sorted(path.parent for path in ROOT.glob("tests/faults/*/model.onnx"))


def assert_reports_as_much(ours, theirs):
    """Whatever stock's session rightly says of its outputs' sizes, ours says too."""
    if theirs.outputs is None:
        return
    shapes = zip(ours.seen["shapes"], theirs.seen["shapes"], theirs.outputs.values(), strict=True)
    for own, stocks, result in shapes:
        if stocks and len(stocks) == result.ndim:
            assert all(b in (a, -1) for a, b in zip(own, stocks, strict=True)), (own, stocks)


@both_ways
@pytest.mark.parametrize("folder", shared_cases() + FAULTS + MODELS, ids=lambda folder: folder.name)
def test_case(folder, way):
    model, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    ours = host(model, feeds, "threads=1", way=way, flags=REPORT)
    assert "rewritten, it gave" not in ours.log or (folder / "error.txt").exists()
    if (folder / "error.txt").exists():
        assert ours.outputs is None
        return
    if all(value.size for value in feeds.values()):  # stock may abort on an empty input
        # The provider takes the graph before ORT's later passes can sharpen its sizes.
        theirs = host(model, feeds, "threads=1", *(["level=1"] if way == "option" else []))
        assert_reports_as_much(ours, theirs)
    if folder in MODELS:
        assert ": rewritten" in ours.log
    expected = theirs.outputs if folder in MODELS else load_arrays(folder / "outputs.npz")
    tolerance = 2e-3 if folder.name.startswith("fp16") else 1e-4 if folder in MODELS else None
    assert_close(list(ours.outputs.values()), [expected[name] for name in ours.outputs], tolerance)

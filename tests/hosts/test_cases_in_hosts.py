"""Every stored case, and every model in ../shared, through both ways into a native host."""

import pytest

from helpers import ROOT, SHARED, assert_close, load_arrays, shared_cases
from native_hosts import REPORT, both_ways, host, needs_hosts

pytestmark = [needs_hosts, pytest.mark.slow]

MODELS = sorted(path.parent for path in SHARED.glob("models/*/model.onnx"))
FAULTS = sorted(path.parent for path in ROOT.glob("tests/faults/*/model.onnx"))


@both_ways
@pytest.mark.parametrize("folder", shared_cases() + FAULTS + MODELS, ids=lambda folder: folder.name)
def test_case(folder, way):
    model, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    ours = host(model, feeds, "threads=1", way=way, flags=REPORT)
    assert "rewritten, it gave" not in ours.log or (folder / "error.txt").exists()
    if (folder / "error.txt").exists():
        assert ours.outputs is None
        return
    theirs = host(model, feeds, "threads=1")
    if folder in MODELS:
        assert ": rewritten" in ours.log
    if theirs.outputs is not None:
        assert ours.seen["shapes"] == theirs.seen["shapes"]
    expected = theirs.outputs if folder in MODELS else load_arrays(folder / "outputs.npz")
    tolerance = 2e-3 if folder.name.startswith("fp16") else 1e-4 if folder in MODELS else None
    assert_close(list(ours.outputs.values()), [expected[name] for name in ours.outputs], tolerance)

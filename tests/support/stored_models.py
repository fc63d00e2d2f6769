"""The models that releases wrote, in tests/stored, and their stored answers."""

from helpers import ROOT, assert_close, load_arrays

STORED = sorted(ROOT.glob("tests/stored/v*/*.onnx"))


def stored_arrays(path):
    name, weights, _ = path.name.split(".")
    arrays = load_arrays(path.with_name(f"{name}.npz"))
    feeds = {k.removeprefix("input/"): v for k, v in arrays.items() if k.startswith("input/")}
    return feeds, [value for key, value in arrays.items() if key.startswith(f"{weights}/")]


def check_stored(path, run):
    """``run`` takes the model's inputs by name, and returns its outputs."""
    feeds, expected = stored_arrays(path)
    # A difference in the last bit may move a rounded activation by one level.
    tolerance = {"int8": 5e-3, "int16": 2e-4}.get(path.name.split(".")[1])
    assert_close(run(feeds), expected, tolerance)

"""The memory that a start takes, in fresh processes."""

import onnx
import pytest

from helpers import SHARED, measures_memory, needs_shared
from large_models import LARGE_MODELS, stacked_lstms
from start_probe import measure_start

pytestmark = measures_memory
# The model with the fewest weights for its nodes, and that for which stock holds least.
QUICK = ("gtcrn", "silero-vad-sequence")


def check_second_start(way, path, cache):
    theirs, ours = (measure_start(each, path, cache, sessions=10) for each in ("stock", way))
    # Large matrices end in padding, and in part of a huge page.
    assert ours["one"] <= 1.01 * theirs["one"] + (8 << 20)
    if ours["is_rewritten"]:
        assert ours["all"] <= 0.6 * theirs["all"]


def check_rewritten_model(way, path, cache):
    assert measure_start(way, path, cache)["is_rewritten"]
    check_second_start(way, path, cache)


@needs_shared
@pytest.mark.parametrize("way", ["class", "patch"])
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in sorted(path.parent.name for path in SHARED.glob("models/*/model.onnx"))
    ],
)
def test_pretrained_models(name, way, tmp_path):
    check_rewritten_model(way, SHARED / "models" / name / "model.onnx", tmp_path)


def test_the_end_of_a_matrix_takes_no_huge_page_of_its_own(tmp_path):
    onnx.save(stacked_lstms(), path := tmp_path / "model.onnx")
    check_rewritten_model("class", path, tmp_path / "cache")


@pytest.mark.slow
@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("make", LARGE_MODELS)
def test_300_mb_of_weights(make, is_external, tmp_path):
    onnx.save(make(), path := tmp_path / "model.onnx", save_as_external_data=is_external)
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    first = measure_start("class", path, tmp_path / "cache")
    assert first["is_rewritten"] == ("without" not in make.__name__)
    assert first["peak"] < 3 * size
    if not is_external:  # stock too maps external weights, and then holds little to share
        check_second_start("class", path, tmp_path / "cache")

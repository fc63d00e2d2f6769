"""The benchmarks' own logic: where figures go, what is compared, and what the floor counts."""

import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from helpers import ROOT, assert_close, stock

sys.path.append(str(ROOT / "benchmarks"))
import floor
import found
import generated
import never_slower
import report
import runtimes
from serving import serve
from settings import Settings
from static_copy import static_copy

PLACE = r"(<!-- figures: cliffs -->)(.*?)(<!-- end -->)"


def test_a_benchmark_rewrites_its_own_place_and_nothing_else(tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    arguments = ["cliffs", "--only", "after the state", "--effort", "0.01", "--into", tmp_path]
    subprocess.run([sys.executable, ROOT / "benchmarks/run.py", *arguments], check=True)
    before, after = ((root / "docs/performance.md").read_text() for root in (ROOT, tmp_path))
    written = re.search(PLACE, after, re.S)[2]
    assert "run.py cliffs" in written and report.processor() in written
    assert "after the state" in written and "transposed" not in written
    assert re.sub(PLACE, "", after, flags=re.S) == re.sub(PLACE, "", before, flags=re.S)


@pytest.mark.parametrize(
    "rest", ["", "<!-- figures: b -->", "<!-- figures: b -->x<!-- figures: c -->y<!-- end -->"]
)
def test_a_missing_marker_loses_no_text(tmp_path, rest):
    text = "<!-- figures: a -->old<!-- end -->" + rest
    (tmp_path / "README.md").write_text(text)
    with pytest.raises(SystemExit, match="figures: b"):
        report.write({"a": "new", "b": "new"}, tmp_path)
    assert (tmp_path / "README.md").read_text() == text


@pytest.mark.parametrize("wrong", [[1.0, 1.1], [1.0, np.nan], [[1.0, 1.0]]])
def test_other_answers_are_not_timed(wrong):
    with pytest.raises(AssertionError, match="ours is more than"):
        runtimes.race({"ORT": lambda: [np.ones(2)], "ours": lambda: [np.array(wrong)]}, 1, 0.01)


def test_the_floor_skips_zero_weights_and_padding():
    taps = np.array([[[1, 0, 1]]], np.float32)
    nodes = [generated.node("Conv", "x taps", "y", pads=[1, 1])]
    model = generated.model(nodes, {"x": [1, 1, 5]}, ["y"], {"taps": taps})
    # Two taps at five places, less one at each end.
    assert floor.count_work(model, {"x": generated.normal(1, 1, 5)}) == (8, 2)


def test_the_floor_counts_recurrent_layers():
    model, feeds = generated.word_model(words=50, width=8)
    weights = 2 * (2 * 4 * 8 * 8) + 8 * 50
    assert floor.count_work(model, feeds) == (len(feeds["words"]) * weights, weights)


def test_each_free_size_grows_in_turn():
    shapes = [feeds["image"].shape for _, feeds in never_slower.sizes(*generated.crnn())]
    assert shapes == [(1, 1, 32, 128), (10, 1, 32, 128), (1, 1, 32, 1280)]


@pytest.mark.parametrize("rate", [8.0, 16.0])
def test_a_static_copy_keeps_the_branch_that_is_taken(tmp_path, rate):
    branches = {
        "then_branch": generated.graph([generated.node("Neg", "x", "negated")], {}, ["negated"]),
        "else_branch": generated.graph([generated.node("Exp", "x", "raised")], {}, ["raised"]),
    }
    nodes = [
        generated.node("Less", "rate limit", "is_low"),
        generated.node("If", "is_low", "y", **branches),
    ]
    limit = np.array(10, np.float32)
    model = generated.model(nodes, {"x": ["size"], "rate": []}, ["y"], {"limit": limit})
    feeds = {"x": generated.normal(3), "rate": np.array(rate, np.float32)}
    copy = onnx.load(static_copy(model, feeds, tmp_path))
    assert "If" not in [node.op_type for node in copy.graph.node]
    assert_close(stock(copy).run(None, {"x": feeds["x"]}), stock(model).run(None, feeds))


def test_the_loop_of_grid_samples_is_timed_without_any_data(tmp_path):
    settings = Settings(tmp_path, tmp_path, None, ("grid-samples",), (1,), False, 0.01)
    assert "| generated-grid-samples | 50 steps |" in found.run(settings)["found"]


def test_requests_of_mixed_lengths_state_their_own_length():
    requests = found.mixed_lengths({"text": np.arange(7)[None], "length": np.array([7])}, 50)
    assert all(each["text"].shape == (1, *each["length"]) for each in requests)
    assert len({each["text"].size for each in requests}) > 40


def test_only_our_process_rewrites_the_model_that_it_serves(tmp_path):
    requests = [{"features": np.ones((steps, 1, 16), np.float32)} for steps in (3, 5)]
    for way in ("ORT", "ours"):
        figures = serve(way, ROOT / "examples/tagger.onnx", requests, 1, tmp_path / way)
        assert figures["time"] > 0 and min(figures["peak"], figures["held"]) > 2**20
        assert (tmp_path / way).exists() == (way == "ours")

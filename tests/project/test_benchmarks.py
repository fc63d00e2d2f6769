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
import generated
import never_slower
import report
import runtimes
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

"""Weights that a file holds leave the process's memory once they are packed."""

import mmap
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph
from helpers import assert_identical, enabled, measures_memory, options, own_model
from internals import as_one_program

WIDTH = 1024


def program():
    g = Graph()
    x = g.input("x", g.random(2, WIDTH))
    return as_one_program(g.model(g.Sin(g.MatMul(x, g.weights(WIDTH, WIDTH))))), g.feeds


def recurrent_op():
    g = Graph()
    tensors = {"X": g.random(1, 3, WIDTH)}
    tensors |= {name: g.random(1, WIDTH, WIDTH, scale=0.02) for name in "WR"}
    return own_model("RNNSequence", tensors)


def resident_bytes_of(path):
    pattern = rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)"
    return 1024 * sum(map(int, re.findall(pattern, Path("/proc/self/smaps").read_text())))


@measures_memory
@pytest.mark.parametrize("make", [program, recurrent_op])
def test_the_pages_of_an_external_file_are_unloaded(make, tmp_path):
    model, feeds = make()
    expected = enabled(model).run(None, feeds)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = enabled(tmp_path / "model.onnx")
    assert_identical(session.run(None, feeds), expected)
    assert str(tmp_path / "weights") in Path("/proc/self/maps").read_text()
    assert resident_bytes_of(tmp_path / "weights") < (tmp_path / "weights").stat().st_size / 8


@measures_memory
@pytest.mark.parametrize("make", [program, recurrent_op])
def test_what_the_user_wrote_to_a_private_mapping_is_kept(make, tmp_path):
    model, feeds = make()
    tensor = max(model.graph.initializer, key=lambda each: each.ByteSize())
    wanted, path = onnx.numpy_helper.to_array(tensor).copy(), tmp_path / "weights"
    wanted.tofile(path)
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    weights = np.frombuffer(mapping, np.float32).reshape(wanted.shape)
    for array in (weights, wanted):
        array[..., ::16, 5] = 0.125  # on one page in many
    settings, value = ort_recurrent.enable(options()), ort.OrtValue.ortvalue_from_numpy(weights)
    settings.add_initializer(tensor.name, value)
    session = ort.InferenceSession(model.SerializeToString(), settings)
    assert 0 < resident_bytes_of(path) < weights.nbytes / 2
    np.testing.assert_array_equal(weights, wanted)
    tensor.CopyFrom(onnx.numpy_helper.from_array(wanted, tensor.name))
    assert_identical(session.run(None, feeds), enabled(model).run(None, feeds))

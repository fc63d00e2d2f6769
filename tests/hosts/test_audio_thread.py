"""A prepared stream's steps neither allocate nor lock, and the C example builds and runs."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile

import ort_recurrent
from frame_models import frame_at, frame_model, random_frames
from graphs import Graph, gru_step
from helpers import ROOT, SHARED, load_arrays, needs_shared, stock
from native_hosts import ORT_HEADERS, built, library_folder, needs_hosts, write_tensors
from ort_recurrent.base.state_metadata import read_pairs

pytestmark = needs_hosts

NONE = {"is_real_time": 1, "allocations": 0, "locks": 0}


def counted(model, inputs, axes, tmp_path, rewrite=False):
    onnx.save(model, tmp_path / "model.onnx")
    files = tmp_path / "model.onnx", write_tensors(tmp_path / "inputs", inputs)
    command = built("tests/native/audio_thread.cc"), ort_recurrent.get_library_path(rewrite=rewrite)
    return json.loads(subprocess.check_output([*command, *files, *map(str, axes)]))


@pytest.mark.parametrize("seed", range(4))
def test_frames(seed, tmp_path):
    model, rewrites = frame_model(seed), seed == 0
    frame = frame_at(random_frames(model, 1), 0)
    model = model if rewrites else ort_recurrent.rewrite(model)
    assert counted(model, frame, [-1] * 3, tmp_path, rewrites) == NONE


def test_the_counts_see_a_stream_that_is_not_prepared(tmp_path):
    model = frame_model(0)
    counts = counted(
        ort_recurrent.rewrite(model), frame_at(random_frames(model, 1), 0), [], tmp_path
    )
    assert min(counts["allocations"], counts["locks"]) >= 3000


@pytest.mark.parametrize("kind", ["layer", "loop", "loop between layers"])
def test_blocks_of_varying_length(kind, tmp_path):
    g = Graph()
    x = g.input("x", g.random(150, 1, 8), ["T", 1, 8])
    x = x if kind == "loop" else g.Tanh(g.MatMul(x, g.weights(8, 8)))
    if kind == "layer":
        y = g.GRU(x, g.weights(1, 24, 8), g.weights(1, 24, 8), hidden_size=8)
    else:
        _, y = g.scan(
            lambda b, h, e: [b.Sin(gru_step(b, e, h, 8, 8))] * 2, [np.zeros((1, 8), "f")], [x]
        )
    model = ort_recurrent.make_streamable(g.model(y))
    assert counted(model, g.feeds, [0], tmp_path) == NONE


@needs_shared
@pytest.mark.parametrize(
    "name",
    ["silero-vad-6.2", "gtcrn", "ul-unas", "dtln-2", "fastenhancer-b", "lisennet", "plc-nsnet2"],
)
def test_pretrained_frames(name, tmp_path):
    model = ort_recurrent.rewrite(SHARED / "models" / name / "model.onnx")
    pairs = read_pairs({entry.key: entry.value for entry in model.metadata_props})
    feeds = load_arrays(SHARED / "models" / name / "inputs.npz")
    inputs = {name: value for name, value in feeds.items() if name not in pairs}
    assert counted(model, inputs, [-1] * len(inputs), tmp_path) == NONE


@needs_shared
def test_an_amplifiers_blocks(tmp_path):
    model = ort_recurrent.rewrite(SHARED / "found/streaming/amp_lstm_block/model.onnx")
    assert counted(model, {"x": np.sin(np.arange(1024, dtype="f"))}, [0], tmp_path) == NONE


@needs_shared
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_example_builds_with_the_cmake_package_and_streams_silero(tmp_path):
    package = Path(ort_recurrent.get_include()).parent
    prefixes = f"-DCMAKE_PREFIX_PATH={package}", f"-DORT_INCLUDE_DIR={ORT_HEADERS}"
    library = f"-DORT_LIBRARY={library_folder() / 'libonnxruntime.so'}"
    environment = os.environ | {"CFLAGS": "-std=c11 -Wall -Wextra -Werror"}
    for arguments in (
        ("-S", ROOT / "examples", "-B", tmp_path, *prefixes, library),
        ("--build", tmp_path),
    ):
        subprocess.run(["cmake", *arguments], env=environment, check=True)

    model, frames = SHARED / "models/silero-vad-6.2/model.onnx", 100
    sound = soundfile.read(SHARED / "cases/speech.wav", 512 * frames, dtype="float32")[0]
    command = [tmp_path / "voice_detection", ort_recurrent.get_library_path(rewrite=True), model]
    printed = subprocess.check_output(command, input=sound.tobytes())
    session, state, expected = stock(model), np.zeros((2, 1, 128), "f"), []
    for window in np.lib.stride_tricks.sliding_window_view(np.pad(sound, (64, 0)), 576)[::512]:
        feeds = {"input": window[None], "state": state, "sr": np.array(16000)}
        probability, state = session.run(None, feeds)
        expected.append(probability.item())
    np.testing.assert_allclose(list(map(float, printed.split())), expected, atol=2e-5)
    assert min(expected) < 0.1 < 0.9 < max(expected)

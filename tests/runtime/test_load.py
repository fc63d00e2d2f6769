"""Memory and processes, over long use."""

import ctypes
import multiprocessing
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_recurrent
from helpers import (
    ROOT,
    assert_close,
    assert_identical,
    enabled,
    measures_memory,
    random_tensors,
    resident_bytes,
    standard_model,
)


def lstm(steps=20, outputs=None):
    tensors = random_tensors(np.random.default_rng(0), "LSTM", steps, 2, 8, 140)
    return standard_model("LSTM", tensors, outputs=outputs)


def run_in_a_worker(threads):
    model, feeds = lstm()
    return ort_recurrent.InferenceSession(model).run(None, feeds), enabled(model, threads).run(
        None, feeds
    )


@measures_memory
def test_a_thousand_sessions_leak_nothing():
    iterator = (
        onnx.load(ROOT / "tests/stored/v1/iterator.int8.onnx"),
        {"tokens": np.zeros((2, 3), np.int64)},
    )
    models = [(model.SerializeToString(), feeds) for model, feeds in (lstm(), iterator)]

    def cycle(count):
        for index in range(count):
            model, feeds = models[index % 2]
            enabled(model).run(None, feeds)
        return resident_bytes()

    # The heap may grow once, after what other tests left in it. A leak grows it in every round.
    before = cycle(100)
    for _ in range(3):
        growth = cycle(1000) - before
        if growth < 1 << 20:
            break
        before += growth
    assert growth < 1 << 20


@measures_memory
def test_scratch_does_not_grow_with_the_steps():
    model, feeds = lstm(50_000, ["", "Y_h"])
    session = enabled(model)
    session.run(None, {"X": feeds["X"][:1000]})
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = resident_bytes("VmHWM")
    session.run(None, feeds)
    assert resident_bytes("VmHWM") - before < 4 << 20


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_in_multiprocessing_workers(method):
    expected = run_in_a_worker(2)
    with multiprocessing.get_context(method).Pool(2) as pool:
        for rewritten, replaced in pool.map_async(run_in_a_worker, [1, 2]).get(120):
            assert_close(rewritten, expected[0])
            assert_identical(replaced, expected[1])


@measures_memory
def test_sessions_share_packed_weights_until_the_last_is_gone(tmp_path):
    tensors = random_tensors(np.random.default_rng(0), "LSTM", 2, 1, 1024, 1024)
    model, feeds = standard_model("LSTM", tensors)
    path, size = tmp_path / "model.onnx", tensors["W"].nbytes + tensors["R"].nbytes
    onnx.save(model, path, save_as_external_data=True)  # so that ORT holds no copy

    def held():
        ctypes.CDLL(None).malloc_trim(0)
        return resident_bytes("RssAnon")

    before = held()
    sessions = [enabled(str(path)) for _ in range(4)]
    expected = sessions[0].run(None, feeds)
    assert size / 2 < held() - before < size * 1.5
    del sessions[:3]
    assert_identical(sessions[0].run(None, feeds), expected)
    sessions.clear()
    assert held() - before < size / 2

"""Pools and clips on the pretrained per-frame models, and from the command line."""

import json
import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ort_recurrent
from frame_models import frame_model
from graphs import ops_in
from helpers import (
    ROOT,
    SHARED,
    assert_same,
    enabled,
    load_arrays,
    needs_shared,
    options,
    resident_bytes,
    stock,
)
from ort_recurrent import Stream, StreamPool
from ort_recurrent.cli import main

PER_FRAME = sorted(path.parent.name for path in SHARED.glob("models/*/stream.npz"))


class Pretrained:
    def __init__(self, name, threads=1):
        folder = SHARED / "models" / name
        self.path, self.clip = folder / "model.onnx", load_arrays(folder / "stream.npz")
        self.scalars = {k: v for k, v in load_arrays(folder / "inputs.npz").items() if not v.ndim}
        self.session = ort_recurrent.InferenceSession(self.path, options(threads))

    def frames(self, which):
        return {name: rows[which] for name, rows in self.clip.items()} | self.scalars


@needs_shared
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("name", PER_FRAME)
def test_steps_clips_and_pools_give_the_same_bits(name, threads, caplog):
    model = Pretrained(name, threads)
    stream, theirs = Stream(model.session), Stream(stock(model.path))
    steps = [stream.step(model.frames(i)) for i in range(100)]
    expected = {key: np.stack([step[key] for step in steps]) for key in steps[0]}
    assert_same(expected, theirs.run(model.frames(slice(100))), 2e-3)

    caplog.clear()  # of what stock's stream said
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        assert_same(Stream(model.session).run(model.frames(slice(100))), expected)
        # Caller i joins in turn i, so that each step has one more of them.
        pool, callers = StreamPool(model.session), []
        for turn in range(70):
            callers.insert(0, pool.open())
            outputs = pool.step(callers, model.frames(slice(turn + 1)))
            assert_same(outputs, {key: rows[: turn + 1] for key, rows in expected.items()})
    assert "one at a time" not in caplog.text


@needs_shared
@pytest.mark.parametrize("name", PER_FRAME)
def test_the_written_models_are_one_node_and_find_every_state(name):
    model = Pretrained(name)
    stream = Stream(model.session)
    expected = stream.run(model.frames(slice(9)))
    for repeat in (ort_recurrent.over_frames, ort_recurrent.over_streams):
        repeated = repeat(model.path, shared=list(model.scalars))
        assert ops_in(repeated) == ["TensorIterator"]
    whole = Stream(enabled(ort_recurrent.over_frames(model.path, shared=list(model.scalars))))
    whole.state = {key: np.zeros_like(value) for key, value in stream.state.items()}
    assert_same(whole.step(model.frames(slice(9))), expected)
    assert_same(whole.state, stream.state)


@pytest.mark.slow
@needs_shared
def test_a_thousand_callers_come_and_go_for_a_million_frames():
    model, rng = Pretrained("silero-vad-6.3"), np.random.default_rng(0)
    reference, pool = stock(model.path), StreamPool(model.session)
    callers, watched = np.array([pool.open() for _ in range(1000)]), {}
    frames, compared, memory = 0, 0, []
    while frames < 1_000_000:
        for place in rng.choice(1000, 3, replace=False):
            pool.close(callers[place])
            watched.pop(callers[place], None)
            callers[place] = pool.open()
            if rng.random() < 0.02:
                watched[callers[place]] = Stream(reference)
        chosen = rng.permutation(callers)[: rng.integers(1, 400)]
        which = rng.integers(300, size=len(chosen))
        outputs = pool.step(chosen, model.frames(which))["output"]
        for row in np.flatnonzero(np.isin(chosen, list(watched))):
            expected = watched[chosen[row]].step(model.frames(which[row]))["output"]
            np.testing.assert_allclose(outputs[row], expected, atol=1e-4)
            compared += 1
        frames += len(chosen)
        memory.append(resident_bytes())
    assert compared > 5000
    assert memory[-1] - memory[len(memory) // 4] < 4 << 20


_PEAK_BEYOND_THE_CLIP = """
import sys, numpy as np, ort_recurrent
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10
stream = ort_recurrent.Stream(ort_recurrent.InferenceSession(sys.argv[1]))
hour = np.full((112_500, 1, 576), 0.1, np.float32)
stream.run({"input": hour[: len(hour) // 60], "sr": np.array(16000)})
before = peak()
stream.run({"input": hour, "sr": np.array(16000)})
print(peak() - before)
"""


@pytest.mark.slow
@needs_shared
def test_an_hour_needs_no_more_scratch_than_a_minute():
    command = [
        sys.executable,
        "-c",
        _PEAK_BEYOND_THE_CLIP,
        SHARED / "models/silero-vad-6.3/model.onnx",
    ]
    assert int(subprocess.check_output(command)) < 2 << 20  # the outputs are 0.45 MB


@pytest.fixture
def path(tmp_path):
    onnx.save(frame_model(7), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("shared", [[], ["--shared", "mode"]])
@pytest.mark.parametrize("axis", ["streams", "frames"])
def test_optimize_over(path, axis, shared):
    output = path.with_name("many.onnx")
    assert main(["optimize", str(path), "-o", str(output), "--over", axis, *shared]) == 0
    firsts = {port.name: port.shape[:1] for port in enabled(output).get_inputs()}
    assert firsts["x"] == [axis]
    assert firsts["mode"] == ([] if shared else [axis])
    assert firsts["cache0"] == ([axis] if axis == "streams" else [1])


def test_optimize_over_frames_needs_state(tmp_path, capsys):
    arguments = ["optimize", str(ROOT / "examples/tagger.onnx"), "-o", str(tmp_path / "many.onnx")]
    assert main([*arguments, "--over", "frames"]) == 1
    assert "make_streamable" in capsys.readouterr().err
    assert main([*arguments, "--shared", "features"]) == 1
    assert not list(tmp_path.iterdir())
    assert main([*arguments, "--over", "frames", "--streamable"]) == 0


def test_bench_reports_each_way(path, capsys):
    arguments = ["bench", str(path), "--streams", "5", "--frames", "7", "--seconds", "0.01"]
    assert main([*arguments, "--frame-ms", "10", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["largest_difference"] < 1e-4
    for way in ("stock", "patch", "plugin", "pool", "clip"):
        assert report[way]["real_time_streams"] == int(10_000 / report[way]["median_us"])
    assert main(arguments) == 0
    assert "StreamPool of 5" in capsys.readouterr().out

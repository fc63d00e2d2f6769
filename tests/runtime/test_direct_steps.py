"""Steps that call a session's only node directly, without going through ORT."""

import gc
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from frame_models import ByHand, frame_at, frame_model, random_frames
from graphs import Graph, gru_step
from helpers import assert_same, enabled, options, rewritten, stock
from ort_recurrent import Stream
from ort_recurrent.runtime.streams import bound


@pytest.fixture
def runs(monkeypatch):
    """Every binding that a stream makes."""
    made, bind = [], bound.bind
    monkeypatch.setattr(bound, "bind", lambda *given: made.append(bind(*given)) or made[-1])
    return made


def check_steps(stream, model, frames):
    reference = ByHand(model)
    for index in range(len(frames["x"])):
        frame = frame_at(frames, index)
        assert_same(stream.step(frame), reference.step(frame), 1e-4)


def patched(model):
    with ort_recurrent.patch():
        return ort.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("open_session", [rewritten, patched, ort_recurrent.InferenceSession])
def test_direct_steps_follow_every_input(open_session, runs):
    model = frame_model(2)
    frames = random_frames(model, 16) | {"mode": np.repeat([7, 1, 7, 7], 4)}
    check_steps(Stream(open_session(model)), model, frames)
    assert [run.is_direct for run in runs] == [True, True]


def test_a_program_inside_a_branch_is_not_called_directly(runs):
    model = frame_model(2)
    inner = ort_recurrent.rewrite(model)
    # The same node, but only one side of an If runs it. The other gives the inputs back.
    taken = onnx.helper.make_graph(inner.graph.node, "taken", [], inner.graph.output)
    text = "skipped () => () { y = Identity(x) loudest = Constant <value = bool[1, 1, 1] {0}> () }"
    skipped = onnx.parser.parse_graph(text)
    for port in inner.graph.input[3:]:
        skipped.node.append(onnx.helper.make_node("Identity", [port.name], [f"{port.name}_out"]))
    skipped.output.extend(inner.graph.output)
    names = [port.name for port in inner.graph.output]
    nodes = [
        onnx.helper.make_node("Cast", ["gain"], ["is_on"], to=onnx.TensorProto.BOOL),
        onnx.helper.make_node("If", ["is_on"], names, then_branch=taken, else_branch=skipped),
    ]
    inner.graph.ClearField("node")
    inner.graph.ClearField("value_info")
    inner.graph.node.extend(nodes)
    stream, frames = Stream(rewritten(inner)), random_frames(model, 8)
    check_steps(stream, model, frames)
    frame = frame_at(frames, 0) | {"gain": np.zeros(1, np.float32)}
    np.testing.assert_array_equal(stream.step(frame)["y"], frame["x"])
    assert [run.is_direct for run in runs] == [False, False]


@pytest.mark.parametrize(
    ("open_session", "stays"), [(stock, False), (enabled, False), (rewritten, True)]
)
def test_other_sessions_go_through_ort(open_session, stays, runs):
    model = frame_model(2, stays)
    check_steps(Stream(open_session(model)), model, random_frames(model, 6))
    assert [run.is_direct for run in runs] == [False, False]


def test_a_profile_and_a_subclass_see_every_step(tmp_path):
    class Counting(ort_recurrent.InferenceSession):
        count = 0

        def run_with_iobinding(self, *arguments):
            self.count += 1
            super().run_with_iobinding(*arguments)

    model, settings = frame_model(2), options()
    session = Counting(model)
    check_steps(Stream(session), model, random_frames(model, 20))
    assert session.count == 18  # the first two are plain runs

    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort_recurrent.InferenceSession(model, settings)
    check_steps(Stream(session), model, random_frames(model, 20))
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) >= 20


@pytest.mark.parametrize(("threads", "is_direct"), [(1, True), (2, False)])
def test_a_long_step_keeps_the_sessions_threads(threads, is_direct, runs):
    g = Graph()
    h = gru_step(g, g.input("x", g.random(1, 600)), g.input("h", g.random(1, 600)), 600, 600)
    model = g.model(g.Sigmoid(g.MatMul(h, g.weights(600, 2))), h)
    stream = Stream(ort_recurrent.InferenceSession(model, options(threads)))
    for _ in range(6):
        stream.step({"x": g.feeds["x"]})
    assert [run.is_direct for run in runs] == [is_direct] * 2


def test_a_stream_outlives_the_restart_of_its_session(runs):
    model = frame_model(2)
    session, frames = rewritten(model), random_frames(model, 8)
    stream = Stream(session)
    check_steps(stream, model, frames)
    expected = Stream(session, initial=stream.state).step(frame_at(frames, 0))
    session.set_providers(["CPUExecutionProvider"])
    del session
    gc.collect()
    assert_same(stream.step(frame_at(frames, 0)), expected)
    assert all(run.is_direct for run in runs)


def test_a_direct_step_that_fails_gives_the_usual_error_and_keeps_the_state(runs):
    g = Graph()
    x = g.Gather(g.weights(5, 8), g.input("token", np.array([1])))
    h = gru_step(g, x, g.input("h", g.random(1, 8)), 8, 8)
    stream = Stream(rewritten(g.model(g.Sigmoid(g.MatMul(h, g.weights(8, 2))), h)))
    for token in range(5):
        stream.step({"token": np.array([token])})
    before = stream.state
    assert [run.is_direct for run in runs] == [True, True]
    with pytest.raises(Exception, match="index 9 is out of range"):
        stream.step({"token": np.array([9])})
    assert_same(stream.state, before)

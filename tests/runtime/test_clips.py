"""`Stream.run`, and `over_frames`."""

import logging
import threading

import numpy as np
import onnx
import pytest

import ort_recurrent
from frame_models import ByHand, frame_at, frame_model, random_frames
from graphs import Graph, ops_in
from helpers import ROOT, assert_same, declare, enabled, make_model, options, rewritten, stock
from ort_recurrent import Stream


def part(frames, start, end):
    return frames | {"x": frames["x"][start:end]}


@pytest.mark.parametrize("seed", range(40))
def test_a_clip_has_the_bits_of_its_steps(seed, caplog):
    model = frame_model(seed)
    session = ort_recurrent.InferenceSession(model, options(1 + seed % 3))
    frames = random_frames(model, 331)
    by_steps, by_runs = Stream(session), Stream(session)
    steps = [by_steps.step(frame_at(frames, i)) for i in range(331)]
    expected = {name: np.stack([step[name] for step in steps]) for name in steps[0]}
    np.testing.assert_allclose(
        expected["y"][:20], ByHand(model).run(part(frames, 0, 20))["y"], atol=1e-4
    )

    with caplog.at_level(logging.INFO, "ort_recurrent"):
        start = 0
        for end in (3, 3, 4, 5, 6, 7, 9, 40, 41, 42, 43, 331):
            if end in (5, 6, 41):
                outputs = {k: v[None] for k, v in by_runs.step(frame_at(frames, start)).items()}
            else:
                outputs = by_runs.run(part(frames, start, end))
            assert_same(outputs, {name: value[start:end] for name, value in expected.items()})
            start = end
    assert_same(by_runs.state, by_steps.state)
    assert "one at a time" not in caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_any_input_may_change_from_frame_to_frame(seed):
    model, rng = frame_model(seed), np.random.default_rng(seed)
    frames = random_frames(model, 50)
    frames |= {"gain": rng.random((50, 1), np.float32), "mode": rng.choice([7, 7, 7, 2], 50)}
    expected = ByHand(model).run(frames)["y"]
    np.testing.assert_allclose(Stream(rewritten(model)).run(frames)["y"], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("open_session", "stays", "reason"),
    [
        (stock, False, "not a rewritten one"),
        (enabled, False, "not a rewritten one"),
        (rewritten, True, "1 Det"),
    ],
)
def test_other_sessions_are_right_and_say_why_they_are_slow(open_session, stays, reason, caplog):
    model = frame_model(1, stays)
    frames = random_frames(model, 9)
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        outputs = Stream(open_session(model)).run(frames)
    assert_same(outputs, ByHand(model).run(frames), 1e-4)
    assert "the frames run one at a time" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_a_clip_that_fails_changes_nothing(open_session):
    model = frame_model(2)
    stream, frames = Stream(open_session(model)), random_frames(model, 6)
    stream.run(frames)
    before = stream.state
    for inputs, message in [
        (frame_at(frames, 0), "has a first axis for the frames"),
        (frames | {"x": frames["x"][None]}, "input 'x' has shape"),
        (
            frames | {"gain": np.ones((5, 1), np.float32)},
            "'gain' has shape .5, 1., but there are 6",
        ),
        (frames | {"x": frames["x"][..., :4]}, "x"),
        (frames | {"cache0": before["cache0"]}, "'cache0' is state"),
        ({"x": frames["x"]}, "gain"),
    ]:
        with pytest.raises(Exception, match=message):
            stream.run(inputs)
        assert_same(stream.state, before)


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_a_frame_that_fails_undoes_those_before_it(open_session):
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    lookup (int64[1] token, float[1, 1, 1] h) => (float[1, 1, 1, 1] y, float[1, 1, 1] h_out)
    <float[3, 1, 1] table = {1, 2, 3}, float[1, 1, 1] w = {0.5}> {
        x = Gather(table, token)
        y, h_out = RNN <hidden_size = 1> (x, w, w, "", "", h)
    }""")
    stream = Stream(open_session(model))
    stream.run({"token": [[0], [1]]})
    before = stream.state
    with pytest.raises(Exception, match="out of"):
        stream.run({"token": [[0], [1], [2], [9], [0]]})
    assert_same(stream.state, before)


def test_a_float16_state_is_rounded_after_every_frame(caplog):
    model = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    half (float16[1, 1, 1] x, float16[1, 1, 1] h) => (float16[1, 1, 1, 1] y, float16[1, 1, 1] h_out)
    <float16[1, 1, 1] w = {15000}> {
        y, last = RNN <hidden_size = 1> (x, w, w, "", "", h)
        mixed = Add(last, h)
        h_out = Mul(mixed, w)
    }""")
    session, x = rewritten(model), np.linspace(-1, 1, 99, dtype="f2").reshape(-1, 1, 1, 1)
    by_steps, at_once = Stream(session), Stream(session)
    with caplog.at_level(logging.INFO, "ort_recurrent"):
        y = at_once.run({"x": x})["y"]
    np.testing.assert_array_equal(y, [by_steps.step({"x": frame})["y"] for frame in x])
    assert_same(at_once.state, by_steps.state)
    assert "one at a time" not in caplog.text


def test_streams_on_threads_share_a_session():
    model = frame_model(3)
    session, frames, results = rewritten(model), random_frames(model, 200), []
    threads = [
        threading.Thread(target=lambda: results.append(Stream(session).run(frames)))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4
    for result in results:
        assert_same(result, Stream(session).run(frames))


@pytest.mark.parametrize("stays", [False, True])
@pytest.mark.parametrize("shared", [(), ("gain", "mode")])
@pytest.mark.parametrize("seed", range(3))
def test_over_frames(seed, shared, stays):
    model = frame_model(seed, stays)
    before = model.SerializeToString()
    repeated = ort_recurrent.over_frames(model, shared=shared)
    assert model.SerializeToString() == before
    onnx.checker.check_model(repeated)
    assert ("Scan" in ops_in(repeated)) == stays

    frames, reference = random_frames(model, 12), ByHand(model)
    if not shared:
        frames |= {"gain": np.ones((12, 1), np.float32), "mode": np.repeat([7, 1, 7], 4)}
    whole = ByHand(None, enabled(repeated))
    assert whole.session.get_inputs()[0].shape[0] == "frames"
    assert_same(whole.step(frames), reference.run(frames), 1e-4)
    assert_same(whole.state, reference.state, 1e-4)
    # The metadata names the state, and the result can be loaded again.
    assert_same(Stream(rewritten(repeated)).step(frames), ByHand(model).run(frames), 1e-4)


def test_over_frames_refuses_what_is_unclear():
    model = frame_model(0)
    for arguments, message in [
        ({"shared": ["cache0"]}, "is state"),
        ({"shared": ["nothing"]}, "'nothing'"),
        ({"shared": ["x", "gain", "mode"]}, "no input is left"),
        ({"state": {"y": "nothing"}}, "'nothing'"),
        ({"state": {"loudest": "x"}}, "differs from input 'x'"),
    ]:
        with pytest.raises(ValueError, match=message):
            ort_recurrent.over_frames(model, **arguments)
    with pytest.raises(ValueError, match="make_streamable"):
        ort_recurrent.over_frames(ROOT / "examples/tagger.onnx")


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("has_layer", [False, True])
def test_a_step_of_one_or_two_nodes_runs_together(has_layer, weights, caplog):
    g = Graph()
    x, h = g.input("x", g.random(1, 1, 40), [1, 1, 40]), g.input("h", g.random(1, 1, 8), [1, 1, 8])
    y, h = g.GRU(x, g.weights(1, 24, 40), g.weights(1, 24, 8), "", "", h, hidden_size=8, outputs=2)
    outputs = [declare(y, np.float32, [1, 1, 1, 8]), declare(h, np.float32, [1, 1, 8])]
    if has_layer:
        outputs[0] = declare(g.MatMul(h, g.weights(8, 3)), np.float32, [1, 1, 3])
    model = make_model(g.nodes, g.inputs, outputs, g.constants)
    session = ort_recurrent.InferenceSession(model, weights=weights)
    frames, name, stream = g.random(50, 1, 1, 40), outputs[0].name, Stream(session)
    expected = np.stack([stream.step({"x": frame})[name] for frame in frames])

    with caplog.at_level(logging.INFO, "ort_recurrent"):
        assert_same(Stream(session).run({"x": frames}), {name: expected})
        pool = ort_recurrent.StreamPool(session)
        callers = [pool.open() for _ in range(3)]
        for frame, row in zip(frames, expected, strict=True):
            assert (pool.step(callers, {"x": np.stack([frame] * 3)})[name] == row).all()
    assert "one at a time" not in caplog.text

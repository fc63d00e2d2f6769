"""What `optimize` and `bench` compare with, and on which inputs."""

import itertools
import json

import numpy as np
import onnx
import pytest

from graphs import Graph, gru_step
from helpers import SHARED, enabled, needs_shared, stock
from ort_recurrent import Stream
from ort_recurrent.cli import auto_weights, main
from ort_recurrent.cli.checking.branches import Branch, unreached_branches
from ort_recurrent.cli.checking.frames import largest_error, make_frames
from ort_recurrent.cli.checking.given_inputs import GivenInputs
from ort_recurrent.cli.checking.trial_inputs import compared_constants, working_inputs
from ort_recurrent.cli.measuring.timing import Timing


def time_types_as(monkeypatch, ratios):
    """Each type that `--weights auto` tries takes the next ratio of the best time so far."""

    def time_in_turns(calls):
        assert all(call() for call in calls.values())
        return {"best": Timing(1, 1), "new": Timing(next(ratios), 1)}

    monkeypatch.setattr(auto_weights, "time_in_turns", time_in_turns)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run a command on a model, with the keywords as its --inputs; return its status and text."""
    monkeypatch.chdir(tmp_path)
    time_types_as(monkeypatch, itertools.repeat(0.9))

    def run(model, line, **inputs):
        onnx.save(model, "model.onnx")
        name, *options = line.split()
        if inputs:
            np.savez("inputs.npz", **inputs)
            options += ["--inputs", "inputs.npz"]
        status = main([name, "model.onnx", *options])
        return status, "".join(capsys.readouterr())

    return run


def gru_model(**attributes):
    g = Graph()
    x = g.input("x", g.random(3, 1, 4), ["steps", "batch", 4])
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4)
    return g.model(*g.GRU(x, *weights, g.weights(1, 24), hidden_size=4, outputs=2, **attributes))


def branch(build):
    g = Graph()
    return g.body(build(g))


def choose(g, condition, name, then, otherwise=lambda b: b.Identity(0.0)):
    return g.If(condition, then_branch=branch(then), else_branch=branch(otherwise), name=name)


def test_the_reference_is_stock(command):
    """Stock takes 0 for an alpha that is left out, so only a real comparison fails."""
    model = gru_model(activations=["Sigmoid", "Affine"])
    status, text = command(model, "optimize -o out.onnx", x=np.ones((3, 2, 4), np.float32))
    assert status == 1
    assert "from stock ONNX Runtime" in text


def test_a_model_that_aborts_stock(command):
    no_steps = np.zeros((0, 1, 4))
    status, text = command(gru_model(), "optimize -o out.onnx", x=no_steps)
    assert status == 0
    assert "Only enable() could run the original" in text
    assert "x [0, 1, 4]" in text
    status, text = command(gru_model(), "bench", x=no_steps)
    assert status == 1
    assert "aborted" in text


def test_a_model_that_stock_refuses(command):
    report = json.loads(command(gru_model(layout=1), "optimize -o out.onnx --json")[1])
    assert report["reference"] == "enable"
    assert "layout" in report["stock_failure"]


def loud_and_quiet_cells(g):
    """Errors in the first cell count a hundred thousand times those in the second."""
    x = g.input("x", g.random(1, 64), [1, 64])
    states = [g.input(name, np.zeros((1, 64), np.float32), [1, 64]) for name in ("loud", "quiet")]
    loud, quiet = (gru_step(g, x, state, 64, 64) for state in states)
    return g.model(g.MatMul(g.Add(loud, g.Mul(quiet, 1e-5)), g.weights(64, 2)))


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ("--tolerance 0.5", ["int8", "int8"]),
        ("--tolerance 2e-3", ["int16", "int8"]),
        ("--tolerance 1e-5", ["float32", "int8"]),
    ],
)
def test_auto_gives_each_layer_the_fastest_type_within_the_tolerance(command, options, types):
    g = Graph()
    model = loud_and_quiet_cells(g)
    line = f"optimize -o out.onnx --json --weights auto {options}"
    report = json.loads(command(model, line, **g.feeds)[1])
    cells = [layer["type"] for layer in report["layers"] if layer["op"] == "GRUCell"]
    assert sorted(cells) == types
    assert report["layers"][-1]["reason"] == "too small to gain"
    written = onnx.load("out.onnx")
    stored = {
        onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name for t in written.graph.initializer
    }
    assert stored & {"int16", "int8"} == set(types) - {"float32"}
    actual, expected = enabled(written).run(None, g.feeds), stock(model).run(None, g.feeds)
    assert largest_error(actual, expected) <= report["tolerance"]


@pytest.mark.parametrize(
    ("ratios", "chosen"),
    [([0.8, 1.2], "int16"), ([1.2, 1.2, 1.2], "float32"), ([0.8, 1.02], "int8")],
)
def test_auto_takes_back_a_type_that_is_slower(command, monkeypatch, ratios, chosen):
    time_types_as(monkeypatch, iter(ratios))
    g = Graph()
    model = loud_and_quiet_cells(g)
    line = "optimize -o out.onnx --json --weights auto --tolerance 0.5"
    layers = json.loads(command(model, line, **g.feeds)[1])["layers"]
    reason = None if chosen == "int8" else "the model was slower with a smaller type"
    assert [(each["type"], each["reason"]) for each in layers[:2]] == [(chosen, reason)] * 2


def test_auto_carries_the_state_and_prints_its_choice(command):
    g = Graph()
    x, h = g.input("x", g.random(1, 64), [1, 64]), g.input("h", g.random(1, 64), [1, 64])
    model = g.model(gru_step(g, x, h, 64, 64))
    line = "optimize -o out.onnx --weights auto --tolerance 5e-3"
    text = command(model, line, x=g.random(40, 1, 64), h=g.feeds["h"])[1]
    assert "int16" in text and "a faster type errs too much" in text
    assert "over 40 frames with the state carried" in text


def test_auto_leaves_alone_what_the_inputs_do_not_reach(command):
    g = Graph()
    x, h = g.input("x", g.random(1, 64), [1, 64]), g.input("h", g.random(1, 64), [1, 64])
    flag = g.input("flag", np.array([True]), [1])

    def cell(inputs):
        def build(b):
            b.rng = g.rng
            return gru_step(b, b.Slice(x, [0], [inputs], [1]), h, inputs, 64)

        return build

    model = g.model(choose(g, flag, "which", cell(60), cell(50)))
    line = "optimize -o out.onnx --json --weights auto --tolerance 0.5"
    layers = json.loads(command(model, line, **g.feeds)[1])["layers"]
    assert {layer["weights"]: (layer["type"], layer["reason"]) for layer in layers} == {
        192 * (64 + 60): ("int8", None),
        192 * (64 + 50): ("float32", "the inputs do not reach it"),
    }


@pytest.mark.parametrize("options", ["", "--tolerance 1 --no-check"])
def test_auto_needs_a_tolerance_and_a_check(command, options):
    g = Graph()
    status, text = command(
        loud_and_quiet_cells(g), f"optimize -o out.onnx --weights auto {options}", **g.feeds
    )
    assert status == 1 and "give --tolerance and --inputs" in text


def test_errors_build_up_over_frames(command):
    g = Graph()
    x, h = g.input("x", g.random(1, 32), [1, 32]), g.input("h", g.random(1, 32), [1, 32])
    total = g.input("total", g.random(1, 32), [1, 32])
    new_h = gru_step(g, x, h, 32, 32)
    model = g.model(new_h, g.Add(total, g.Mul(new_h, 0.001)))
    h_out, total_out = (port.name for port in model.graph.output)
    line = "optimize -o out.onnx --json --weights int8 --tolerance 9"
    line += f" --state {h_out}=h --state {total_out}=total"
    frames, start = g.random(60, 1, 32), np.zeros((1, 32))
    one, many = (
        json.loads(command(model, line, x=frames[:count], h=start, total=start)[1])
        for count in (1, 60)
    )
    assert (one["frames"], many["frames"], many["reference"]) == (1, 60, "stock")
    assert many["state"] == {h_out: "h", total_out: "total"}
    assert many["error"] > one["error"] > 0


def test_only_generated_inputs_are_drawn_anew():
    first = {name: np.array([-1, 1], np.float32) for name in ("given", "generated", "h")}
    given = GivenInputs({"given": first["given"], "h": first["h"]})
    frames = make_frames(first, {}, {"h": "y"}, given)
    assert len({frame["generated"].tobytes() for frame in frames}) == len(frames) == 200
    assert all(frame["given"] is first["given"] for frame in frames)
    assert not any("h" in frame for frame in frames[1:])


def test_unreached_branches_in_loops_and_other_branches():
    g = Graph()
    x = g.input("x", g.random(3, 1))

    def scanned(b, total, entry):
        positive = b.Greater(entry, 0.0)
        return [b.Add(total, choose(b, positive, "in scan", lambda c: c.Identity(1.0)))]

    def looped(b, i, total):
        late = choose(b, b.Greater(i, 5), "in loop", lambda c: c.Identity(1.0))
        return b.Identity(True), b.Add(total, late)

    large = g.Greater(g.ReduceMax(x, keepdims=0), 9.0)
    model = g.model(
        *g.scan(scanned, [0.0], [x], stacked=0),
        *g.loop(looped, 2, [0.0], stacked=0),
        choose(g, large, "outer", lambda b: choose(b, large, "inner", lambda c: c.Neg(1.0))),
    )
    frames = [{"x": np.array(rows, np.float32)} for rows in ([[1], [1]], [[-1], [1]], [[10]])]
    assert set(unreached_branches(model, frames[:1], {})) == {
        Branch("in scan", "else_branch"),
        Branch("in loop", "then_branch"),
        Branch("outer", "then_branch"),
    }
    assert set(unreached_branches(model, frames, {})) == {
        Branch("in loop", "then_branch"),
        Branch("inner", "else_branch"),
    }


def test_sizes_and_selectors_are_searched():
    g = Graph()
    x, h = g.input("x", g.random(1, 1), [None, None]), g.input("h", g.random(1, 4), [None, 4])
    is_fast = g.Equal(g.Cast(g.input("rate", np.array(0), []), to=1), 48000.0)
    model = g.model(g.Concat(g.MatMul(x, g.weights(480, 4)), h, axis=1), is_fast)
    feeds = working_inputs(stock(model), {}, [], compared_constants(model))
    assert (feeds["x"].shape, feeds["h"].shape, feeds["rate"]) == ((1, 480), (1, 4), 48000)


def test_the_report_says_what_was_neither_changed_nor_checked(command):
    g = Graph()
    x = g.input("x", g.random(2))
    large = g.Greater(g.ReduceMax(x, keepdims=0), 9.0)
    model = g.model(choose(g, large, "gate", lambda b: b.Neg(1.0)))
    status, text = command(model, "optimize -o out.onnx")
    assert (status, onnx.load("out.onnx")) == (0, model)
    assert "Nothing changed" in text
    assert "never reached the then_branch of If 'gate'" in text
    assert "else_branch" not in text
    assert "Nothing changed" not in command(gru_model(), "optimize -o out.onnx --no-check")[1]


@pytest.mark.parametrize("output", ["inputs.npz", "./model.onnx", "weights.data"])
def test_no_file_that_is_read_is_written(command, tmp_path, output):
    model = gru_model()
    onnx.external_data_helper.convert_model_to_external_data(model, True, "weights.data", 0)
    status, text = command(model, f"optimize -o {output}", x=np.ones((2, 1, 4)))
    assert status == 1
    assert "a file that this command reads" in text
    assert np.load(tmp_path / "inputs.npz")["x"].shape == (2, 1, 4)


@pytest.mark.parametrize("output", ["out.ort", "out.ORT"])
def test_an_ort_name_is_refused(command, tmp_path, output):
    status, text = command(gru_model(), f"optimize -o {output}")
    assert (status, (tmp_path / output).exists()) == (1, False)
    assert ".ort" in text


@needs_shared
@pytest.mark.parametrize("name", ["silero-vad-6.2", "silero-vad-6.3"])
def test_silero_needs_no_options(command, name):
    model = onnx.load(SHARED / "models" / name / "model.onnx")
    report = json.loads(command(model, "optimize -o out.onnx --json")[1])
    assert (report["reference"], report["frames"]) == ("stock", 200)
    assert report["state"] == {"stateN": "state"}
    assert report["unreached_branches"][0]["branch"] == "else_branch"  # that for 8 kHz
    assert json.loads(command(model, "bench --seconds 0.01 --json")[1])["streaming"]


def test_a_model_that_rounds_to_levels_has_the_tolerance_of_int8(command):
    g = Graph()
    x, h = g.input("x", g.random(1, 4), [1, 4]), g.input("h", g.random(1, 4), [1, 4])
    rounded = g.DequantizeLinear(*g.DynamicQuantizeLinear(g.Tanh(g.Add(x, h)), outputs=3))
    status, text = command(g.model(rounded), "optimize -o out.onnx --json")
    assert status == 0
    assert json.loads(text)["tolerance"] == 0.1


@pytest.mark.parametrize("frames", [12, 13])
def test_a_fixed_axis_of_time_is_named(command, frames):
    g = Graph()
    x = g.input("x", g.random(1, 4, frames), [1, 4, frames])
    model = g.model(g.Conv(g.Conv(x, g.weights(4, 4, 3), strides=[2]), g.weights(4, 4, 5)))
    status, text = command(model, "optimize -o out.onnx --streamable")
    assert status and "time={'x': 2}" in text
    status, text = command(model, "optimize -o out.onnx --time x:2")
    assert not status, text
    assert not isinstance(enabled(onnx.load("out.onnx")).get_inputs()[0].shape[2], int)


def test_a_model_on_spectra_is_wrapped(command):
    g = Graph()
    model = g.model(g.Mul(g.input("x", g.random(1, 17, 2), [1, 17, 2]), 0.5))
    status, text = command(model, "optimize -o out.onnx --stft sqrt-hann:32:16")
    assert not status and "Checked against stock" in text, text
    x = g.random(64)
    y = Stream(enabled(onnx.load("out.onnx"))).step({"samples": x})["samples_out"]
    np.testing.assert_allclose(y[16:], x[:-16] / 2, atol=1e-5)

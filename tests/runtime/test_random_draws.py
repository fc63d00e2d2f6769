"""Models that sample: a stream gives what runs by hand would, and the command line checks them."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from helpers import enabled, options, rewritten, stock
from ort_recurrent import Stream, StreamPool
from ort_recurrent.base.draws import model_draws
from ort_recurrent.cli import main
from state_models import draw, parsed, sampler

X = draw(2, 4)


def by_hand(model, count):
    session, h, results = stock(model), np.zeros_like(X), []
    for _ in range(count):
        y, h = session.run(None, {"x": X, "h": h})
        results.append(y)
    return results


def assert_steps(step, model, count=8):
    for expected in by_hand(model, count):
        np.testing.assert_allclose(step(), expected, atol=1e-5)


@pytest.mark.parametrize("open_session", [stock, enabled, rewritten])
@pytest.mark.parametrize("rows", ["N", "M"], ids=["sized by name", "sized by trial"])
def test_trials_take_no_draw(rows, open_session):
    model = sampler(rows)
    stream = Stream(open_session(model))

    def step():
        assert stream.run({"x": np.zeros((0, 2, 4), np.float32)})["y"].shape == (0, 2, 4)
        assert stream.step({"x": X[:0]}).get("y", X[:0]).size == 0
        return stream.step({"x": X})["y"]

    assert_steps(step, model)


@pytest.mark.parametrize("open_session", [stock, rewritten])
def test_pools_and_clips_take_one_draw_for_each_frame(open_session):
    model = sampler("M")
    pool = StreamPool(open_session(model))
    caller = pool.open()

    def step():
        pool.step([], {"x": X[None][:0]})
        return pool.step([caller], {"x": X[None]})["y"][0]

    assert_steps(step, model)
    clip = Stream(open_session(model)).run({"x": np.stack([X] * 6)})["y"]
    np.testing.assert_allclose(clip, by_hand(model, 6), atol=1e-5)


def test_declared_ports_pair_without_a_draw_when_the_file_is_gone(tmp_path):
    onnx.save(model := sampler(), tmp_path / "model.onnx")
    session = stock(tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()
    stream = Stream(session)
    assert_steps(lambda: stream.step({"x": X})["y"], model)


def test_a_trial_leaves_no_second_profile(tmp_path):
    model, settings = sampler("M"), options()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(model.SerializeToString(), settings)
    stream = Stream(session)
    assert_steps(lambda: stream.step({"x": X})["y"], model)
    assert [str(path) for path in tmp_path.iterdir()] == [session.end_profiling()]


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize(("shape", "op"), [("2, K", "Identity"), ("", "Squeeze")])
def test_an_output_that_changes_its_size_takes_no_second_draw(open_session, shape, op):
    last = f"kept = Relu(noise)  places = NonZero(kept)  y = {op}(places)"
    model = sampler(result=f"int64[{shape}] y", last=last)
    stream = Stream(open_session(model))
    assert_steps(lambda: stream.step({"x": X})["y"], model, 60)


@pytest.mark.parametrize(
    ("nodes", "is_drawing"),
    [
        ("y = Bernoulli(x)", True),
        ("y = Dropout(x, x, on)", True),
        ("y = Dropout(x)", False),
        ("RandomNormal = Neg(x)  y = Neg(RandomNormal)", False),
        (
            """y = If (on) <then_branch = a () => (float p) { p = RandomUniformLike(x) },
                            else_branch = b () => (float q) { q = Neg(x) }>""",
            True,
        ),
    ],
)
def test_which_models_draw(nodes, is_drawing):
    model = parsed(f"g (float x, bool on) => (float y) {{ {nodes} }}")
    assert model_draws(memoryview(model.SerializeToString())) == is_drawing


@pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])
@pytest.mark.parametrize("more", [[], ["--over", "frames"], ["--over", "streams"]])
def test_optimize_gives_both_sides_the_same_draws(seed, more, tmp_path):
    onnx.save(sampler(seed=seed), tmp_path / "in.onnx")
    assert (
        main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), *more]) == 0
    )
    assert (b"seed" in (tmp_path / "out.onnx").read_bytes()) == bool(seed)


def test_bench_gives_both_sides_the_same_draws(tmp_path, capsys):
    onnx.save(sampler(seed=""), tmp_path / "in.onnx")
    more = ["--streams", "2", "--frames", "2", "--seconds", "0.01", "--json"]
    assert main(["bench", str(tmp_path / "in.onnx"), *more]) == 0
    assert json.loads(capsys.readouterr().out)["largest_difference"] < 1e-4

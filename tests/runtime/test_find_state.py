"""Every way in finds the same state, and none takes another input for it."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import ort_recurrent
from helpers import SHARED, enabled, load_arrays, needs_shared, rewritten, stock
from ort_recurrent import Stream, StreamPool
from ort_recurrent.base.state_metadata import for_user
from ort_recurrent.cli import main
from state_models import draw, parsed, recorded


def one_state(state, output, width=4, signal="x", result="y", order=1):
    inputs = [f"float[1, {width}] {signal}", f"float[1, 4] {state}"][::order]
    outputs = [f"float[1, {width}] {result}", f"float[1, 4] {output}"][::order]
    last = "Neg" if width == 4 else "ReduceMean <axes = [1]>"
    return parsed(f"""g ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
        u = Add({signal}, {state})  v = Tanh(u)  {output} = Sin(v)
        {result} = {last} ({output}) }}""")


SWAPPED_NAMES = """g (float[1,1,4] x, float[1,1,4] a_in, float[1,1,4] b_in)
    => (float[1,1,1] y, float[1,1,4] a_out, float[1,1,4] b_out) {
    Y, b_out = GRU <hidden_size = 4> (x, W, R, , , a_in)
    Z, a_out = GRU <hidden_size = 4> (b_out, W, R, , , b_in)
    y = ReduceMean <axes = [2]> (a_out) }"""
CACHE_BESIDE_A_CELL = """g (float[1,1,4] x, float[2,1,4] p, float[1,1,4] q)
    => (float[1,1,1] y, float[1,1,4] r, float[2,1,4] s) {
    seen = Concat <axis = 0> (p, x)
    s = Slice(seen, one, three)
    mean = ReduceMean <axes = [0]> (seen)
    Y, r = GRU <hidden_size = 4> (mean, W, R, , , q)
    y = ReduceMean <axes = [2]> (r) }"""
TWO_LAYERS = """g (float[1,1] x, float[1,4] a, float[1,4] b)
    => (float[1,1] y, float[1,4] q, float[1,4] p) {
    u = Add(x, a)  p = Tanh(u)  v = Add(p, b)  q = Tanh(v)  y = ReduceMean <axes = [1]> (q) }"""
# Each cache is replaced whole, and the second one's next value is computed from the first.
CHAIN_OF_CACHES = """g (float[1,4] x, float[1,4] cache_in_0, float[1,4] cache_in_1)
    => (float[1,4] y, float[1,4] cache_out_0, float[1,4] cache_out_1) {
    cache_out_0 = Tanh(x)  u = Add(cache_out_0, cache_in_0)
    cache_out_1 = Tanh(u)  y = Add(cache_out_1, cache_in_1) }"""
NAMESAKES_FIRST = """g (float[1,4] k_in, float[1,1] x) => (float[1,4] k_out, float[1,4] y) {
    u = Add(x, k_in)  k_out = Tanh(u)  y = Neg(k_out) }"""
SETTING_FIRST = """g (float[1] gain, float[1,4] audio_in, float[1,4] h_in)
    => (float[1,4] audio_out, float[1,4] h_out) {
    u = Mul(audio_in, gain)  v = Add(u, h_in)  h_out = Tanh(v)  audio_out = Neg(h_out) }"""

CASES = {
    "in and out": (one_state("h_in", "h_out"), {"h_in": "h_out"}),
    "i and o": (one_state("r1i", "r1o"), {"r1i": "r1o"}),
    "prev and next": (one_state("prev", "next", result="output"), {"prev": "next"}),
    "numbers": (one_state("input_1", "output_1"), {"input_1": "output_1"}),
    "numbers on all": (
        one_state("input_1", "output_1", signal="input_0", result="output_0"),
        {"input_1": "output_1"},
    ),
    "the only such shape": (one_state("mem", "carry", width=1), {"mem": "carry"}),
    "numbers out of order": (
        one_state("input_1", "output_1", signal="input_0", result="output_0", order=-1),
        {"input_1": "output_1"},
    ),
    "a signal named like a pair": (
        one_state("s", "t", width=1, signal="audio_in", result="audio_out"),
        {"s": "t"},
    ),
    "no telling name": (one_state("s", "t", width=1), {"s": "t"}),
    "last": (one_state("last", "last_out", result="output"), {"last": "last_out"}),
    "state first": (one_state("mem", "carry", width=1, order=-1), {"mem": "carry"}),
    "namesakes first": (parsed(NAMESAKES_FIRST), {"k_in": "k_out"}),
    "swapped names": (parsed(SWAPPED_NAMES), {"a_in": "b_out", "b_in": "a_out"}),
    "cache and cell": (parsed(CACHE_BESIDE_A_CELL, one=[1], three=[3]), {"p": "s", "q": "r"}),
    "two layers": (parsed(TWO_LAYERS), {"a": "p", "b": "q"}),
    "chain": (parsed(CHAIN_OF_CACHES), {f"cache_in_{i}": f"cache_out_{i}" for i in range(2)}),
    "setting first": (parsed(SETTING_FIRST), {"h_in": "h_out"}),
}
each_case = pytest.mark.parametrize(("model", "pairs"), CASES.values(), ids=CASES)


def frame_for(model, state):
    ports = stock(model).get_inputs()
    return {port.name: draw(*port.shape) for port in ports if port.name not in state}


def state_after_a_step(session, frame, pairs):
    zeros = {p.name: np.zeros(p.shape, np.float32) for p in session.get_inputs() if p.name in pairs}
    return dict(zip(pairs, session.run(list(pairs.values()), frame | zeros), strict=True))


@each_case
@pytest.mark.parametrize("open_session", [stock, enabled, rewritten])
def test_streams_and_pools_find_it(model, pairs, open_session):
    session, frame = open_session(model), frame_for(model, pairs)
    stream, pool = Stream(session), StreamPool(session)
    stream.step(frame)
    pool.step([caller := pool.open()], frame)
    expected = state_after_a_step(stock(model), frame, pairs)
    for state in (stream.state, pool.state(caller)):
        assert state.keys() == pairs.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(state[name], value, atol=1e-5)


@each_case
def test_the_pass_and_the_repeated_models_record_it(model, pairs):
    for transform in (ort_recurrent.rewrite, ort_recurrent.over_frames, ort_recurrent.over_streams):
        assert recorded(transform(model)) == pairs
    named = {each.node for each in ort_recurrent.explain(model) if each.op == "carried state"}
    assert named <= pairs.keys()


@each_case
def test_the_command_line_carries_it(model, pairs, tmp_path, capsys):
    onnx.save(model, tmp_path / "in.onnx")
    assert (
        main(["optimize", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "o.onnx"), "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["state"] == for_user(pairs)
    assert report["frames"] > 1


def test_an_input_that_may_be_the_signal_is_not_called_state():
    model = one_state("s", "t")  # all four have one shape
    assert [str(each) for each in ort_recurrent.explain(model)] == [
        "graph 'g' becomes TensorIterator"
    ]
    assert recorded(ort_recurrent.rewrite(model)) == {}
    with pytest.raises(ValueError, match="state="):
        ort_recurrent.over_frames(model)


FORGOTTEN = {
    "beside a cell": """g (float[1,1,4] x, float[1,1,2] gain, float[1,1,4] h)
        => (float[1,1,1] level, float[1,1,2] y, float[1,1,4] hn) {
        Y, hn = GRU <hidden_size = 4> (x, W, R, , , h)
        m = ReduceMean <axes = [2]> (hn)  y = Mul(m, gain)
        level = ReduceMax <axes = [2]> (y) }""",
    "beside a named state": """g (float[1,1] x, float[1,2] gain, float[1,4] a_in)
        => (float[1,1] level, float[1,2] y, float[1,4] a_out) {
        a_out = Add(x, a_in)
        m = ReduceMean <axes = [1]> (a_out)  y = Mul(m, gain)
        level = ReduceMax <axes = [1]> (y) }""",
    "in the signal's shape": """g (float[1,4] x, float[1,4] gain)
        => (float[1,1] level, float[1,4] y) {
        y = Mul(x, gain)  level = ReduceMax <axes = [1]> (y) }""",
    "with an unrelated output": """g (float[1,1] x, float[1,2] gain)
        => (float[1,1] y, float[1,2] z) {
        m = ReduceMean <axes = [1]> (gain)  y = Mul(x, m)
        both = Concat <axis = 1> (x, x)  z = Tanh(both) }""",
    "the signal": """g (float[1,4] gain, float[1] x, float[1,4] h_in)
        => (float[1,4] gain_out, float[1,1] level, float[1,4] h_out) {
        u = Mul(gain, x)  h_out = Add(u, h_in)  gain_out = Neg(h_out)
        level = ReduceMax <axes = [1]> (h_out) }""",
}


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize("text", FORGOTTEN.values(), ids=FORGOTTEN)
def test_a_forgotten_input_is_an_error(text, open_session):
    model = parsed(text)
    with pytest.raises(ValueError, match="lacks input 'gain'"):
        Stream(open_session(model)).step({"x": frame_for(model, ())["x"]})
    assert "gain" not in recorded(ort_recurrent.over_streams(model))


@pytest.mark.parametrize("open_session", [stock, rewritten])
@pytest.mark.parametrize(
    ("text", "state"),
    [
        (
            "g (float[2] a) => (float[2] y, float[2] a_out) { a_out = Cos(a) y = Neg(a) }",
            "a",
        ),
        (
            "g (float[2] x, float[1] t) => (float[2] y, float[1] u) { u = Cos(t) y = Add(x, t) }",
            "t",
        ),
    ],
)
def test_leaving_an_input_out_settles_what_the_model_does_not(text, state, open_session):
    model = parsed(text)
    stream = Stream(open_session(model))
    stream.step(frame_for(model, [state]))
    assert stream.state.keys() == {state}
    assert (stream.state[state] == 1).all()


def test_a_session_outlives_its_file(tmp_path):
    model, pairs = CASES["the only such shape"]
    onnx.save(model, tmp_path / "model.onnx")
    stream = Stream(stock(tmp_path / "model.onnx"))
    (tmp_path / "model.onnx").unlink()
    stream.step(frame_for(model, pairs))
    assert stream.state.keys() == pairs.keys()


def test_a_record_that_lacks_the_caches_is_completed_by_name():
    model, pairs = CASES["chain"]
    stored = ort_recurrent.rewrite(model)
    onnx.helper.set_model_props(stored, {"ort_recurrent.state": "{}"})
    stream = Stream(enabled(stored))
    stream.step(frame_for(model, pairs))
    assert stream.state.keys() == pairs.keys()
    assert recorded(ort_recurrent.over_frames(stored)) == pairs


_WITHOUT_ONNX = """
import sys, numpy as np, onnxruntime as ort, ort_recurrent
for path, state in ((sys.argv[1], {"t": "s"}), (sys.argv[2], None)):
    stream = ort_recurrent.Stream(ort.InferenceSession(path, ort_recurrent.enable()), state)
    for _ in range(4):
        stream.step({"x": np.ones((1, 1), "f")})
print("onnx" in sys.modules)
"""


def test_the_graph_is_not_read_if_the_state_is_given_or_recorded(tmp_path):
    model, _ = CASES["no telling name"]
    paths = tmp_path / "original.onnx", tmp_path / "stored.onnx"
    onnx.save(model, paths[0])
    onnx.save(ort_recurrent.rewrite(model), paths[1])
    assert (
        subprocess.check_output([sys.executable, "-c", _WITHOUT_ONNX, *paths]).strip() == b"False"
    )


def with_out(*names):
    return {name: f"{name}_out" for name in names}


PRETRAINED = {
    "silero-vad-6.2": {"state": "stateN"},
    "silero-vad-6.3": {"state": "stateN"},
    "silero-vad-sequence": {"h": "hn", "c": "cn"},
    "dtln-1": {"input_3": "tf_op_layer_stack_2"},
    "dtln-2": {"input_5": "tf_op_layer_stack_5"},
    "plc-nsnet2": {"h01": "hn1", "h02": "hn2"},
    "gtcrn": with_out("conv_cache", "tra_cache", "inter_cache"),
    "ul-unas": with_out("conv_cache", "tfa_cache", "inter_cache"),
    "fastenhancer-b": {f"cache_in_{k}": f"cache_out_{k}" for k in range(3)},
    "lisennet": {f"cache_in_{k}": f"cache_out_{k}" for k in range(9)},
    "firered-vad": {"caches_in": "caches_out"},
    "dfn3-enc": {},
    "dfn3-erb-dec": {},
    "dfn3-df-dec": {},
    "pyannote-segmentation": {},
    "tashkeel": {},
}


@needs_shared
@pytest.mark.parametrize(("name", "pairs"), PRETRAINED.items(), ids=PRETRAINED)
def test_pretrained_models(name, pairs, tmp_path, capsys):
    folder = SHARED / "models" / name
    path, feeds = folder / "model.onnx", load_arrays(folder / "inputs.npz")
    assert recorded(ort_recurrent.rewrite(path)) == pairs
    if not pairs:
        return
    assert recorded(ort_recurrent.over_frames(path)) == pairs
    stream = Stream(session := stock(path))
    stream.step({key: value for key, value in feeds.items() if key not in pairs})
    zeros = {key: np.zeros_like(feeds[key]) for key in pairs}
    for key, value in zip(pairs, session.run(list(pairs.values()), feeds | zeros), strict=True):
        np.testing.assert_array_equal(stream.state[key], value)
    options = ["--inputs", str(folder / "inputs.npz"), "--tolerance", "1", "--json"]
    assert main(["optimize", str(path), "-o", str(tmp_path / "out.onnx"), *options]) == 0
    assert json.loads(capsys.readouterr().out)["state"] == for_user(pairs)

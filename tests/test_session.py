"""InferenceSession as a drop-in for ORT's."""

import copy
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import oracle
import ort_recurrent
from graphs import Graph, ops_in
from helpers import assert_close, options, random_tensors, standard_model, stock

TENSORS = random_tensors(np.random.default_rng(0), "LSTM", 3, 2, 4, 5)
MODEL, FEEDS = standard_model("LSTM", TENSORS, hidden_size=5)
EXPECTED = oracle.run("LSTM", TENSORS, {})


def loaded_ops(tmp_path, model=MODEL, settings=None, **arguments):
    """Return the ops that ORT was given, which also shows that it got the caller's options."""
    settings = settings or options()
    settings.optimized_model_filepath = str(tmp_path / "seen.onnx")
    ort_recurrent.InferenceSession(model, settings, **arguments)
    return ops_in(onnx.load(tmp_path / "seen.onnx"))


def test_it_takes_what_ort_takes(tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    for session in (
        *map(ort_recurrent.InferenceSession, (path, str(path), path.read_bytes(), MODEL)),
        ort_recurrent.InferenceSession(
            path_or_bytes=path, providers=[("CPUExecutionProvider", {})]
        ),
    ):
        assert isinstance(session, ort.InferenceSession)
        session.set_providers(["CPUExecutionProvider"])
        assert_close(session.run(None, FEEDS), EXPECTED)


def test_the_callers_options_are_used_and_can_be_used_again(tmp_path):
    settings = options()
    assert (
        loaded_ops(tmp_path, settings=settings)
        == loaded_ops(tmp_path, settings=settings)
        == ["LSTMSequence"]
    )


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_first_leaves_the_model_alone(tmp_path):
    assert loaded_ops(tmp_path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"]) == [
        "LSTM"
    ]


def test_weights_that_the_options_replace_are_honoured():
    settings, other = options(), -TENSORS["R"]
    settings.add_initializer("R", value := ort.OrtValue.ortvalue_from_numpy(other))
    actual = ort_recurrent.InferenceSession(MODEL, settings).run(None, FEEDS)
    assert_close(actual, oracle.run("LSTM", TENSORS | {"R": value.numpy()}, {}))


def test_the_ort_format(tmp_path):
    settings = options()
    settings.optimized_model_filepath = path = str(tmp_path / "model.ort")
    ort.InferenceSession(MODEL.SerializeToString(), settings)
    assert_close(ort_recurrent.InferenceSession(path).run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize("model", ["missing.onnx", b"not a model"])
def test_errors_are_orts_own(model):
    with pytest.raises(Exception, match="ONNXRuntimeError") as theirs:
        stock(model)
    with pytest.raises(theirs.type):
        ort_recurrent.InferenceSession(model)


def test_a_rewritten_model_that_does_not_load_costs_nothing(monkeypatch):
    monkeypatch.setattr("ort_recurrent.editor.FORMAT_VERSION", 99)
    with pytest.warns(UserWarning, match="left the model as it is"):
        session = ort_recurrent.InferenceSession(MODEL)
    assert_close(session.run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("directoin", "unknown attribute 'directoin'"), ("format_version", "upgrade")],
)
def test_our_own_ops_attributes_are_checked(name, expected):
    model = ort_recurrent.rewrite(MODEL)
    model.graph.node[0].attribute[-1].CopyFrom(onnx.helper.make_attribute(name, 2))
    with pytest.raises(ValueError, match=f"node 'cell'.*{expected}"):
        ort_recurrent.InferenceSession(model)


def through_extensions():
    g = Graph()
    x, _ = g.NegPos(g.input("X", TENSORS["X"]), domain="ai.onnx.contrib", outputs=2)
    model = g.model(g.LSTM(x, *(TENSORS[name] for name in "WRB"), hidden_size=5))
    return model, oracle.run("LSTM", TENSORS | {"X": np.minimum(TENSORS["X"], 0)}, {})[:1]


def test_an_extensions_op_feeds_an_lstm(tmp_path):
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    model, expected = through_extensions()
    registered = options()
    registered.register_custom_ops_library(library)
    for session in (
        ort_recurrent.InferenceSession(model),
        ort.InferenceSession(model.SerializeToString(), ort_recurrent.enable(registered)),
        ort_recurrent.InferenceSession(model, registered),
    ):
        assert_close(session.run(None, FEEDS), expected)
    assert loaded_ops(tmp_path, model) == ["NegPos", "LSTMSequence"]


def test_missing_extensions_are_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime_extensions", None)
    with pytest.raises(ImportError, match=r"pip install 'ort-recurrent\[extensions\]'"):
        ort_recurrent.InferenceSession(through_extensions()[0])


def test_bytes_with_external_data_in_a_named_folder(tmp_path):
    path, settings = tmp_path / "model.onnx", options()
    onnx.save(copy.deepcopy(MODEL), path, save_as_external_data=True, size_threshold=0)
    key = "session.model_external_initializers_file_folder_path"
    settings.add_session_config_entry(key, str(tmp_path))
    actual, expected = (
        ort_recurrent.InferenceSession(*given, weights="int8").run(None, FEEDS)
        for given in ((path.read_bytes(), settings), (MODEL,))
    )
    np.testing.assert_array_equal(actual[0], expected[0])


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_weights_that_have_no_effect_say_so():
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.warns(UserWarning, match="weights='int8' has no effect: a provider other"):
        ort_recurrent.InferenceSession(MODEL, providers=providers, weights="int8")

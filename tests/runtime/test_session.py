"""InferenceSession as a drop-in for ORT's."""

import copy
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import oracle
import ort_recurrent
from graphs import ops_in
from helpers import (
    ROOT,
    assert_close,
    declare,
    make_model,
    options,
    standard_model,
    stock,
)
from lstm_session import FEEDS, MODEL, TENSORS, through_extensions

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


@pytest.fixture
def gpu_build(monkeypatch):
    """Return providers that would put a GPU first. ORT itself still runs on the CPU."""
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    return providers


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "ort_recurrent")
    return caplog


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    "providers",
    [
        ort.get_available_providers(),
        ["CUDAExecutionProvider", "CPUExecutionProvider"],
        [("CUDAExecutionProvider", {"device_id": 0})],
    ],
)
def test_lists_that_run_on_the_cpu_are_rewritten(tmp_path, log, providers):
    assert loaded_ops(tmp_path, providers=providers) == ["LSTMSequence"]
    assert not log.records


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_first_leaves_the_model_alone(tmp_path, log, gpu_build):
    assert loaded_ops(tmp_path, providers=gpu_build) == ["LSTM"]
    assert "a provider other than the CPU" in log.text


def negation(opset=17):
    node = onnx.helper.make_node("Neg", ["x"], ["y"])
    return make_model([node], [declare("x")], [declare("y")], opset=opset)


def test_a_model_with_nothing_to_rewrite_is_logged(log):
    ort_recurrent.InferenceSession(negation())
    (record,) = log.records
    assert record.name == "ort_recurrent"
    assert "nothing left to rewrite" in record.message


@pytest.mark.parametrize("model", [negation(), MODEL])
def test_an_opset_that_is_too_new_says_so(model):
    model = copy.deepcopy(model)
    model.opset_import[0].version = 99
    for given in (model, model.SerializeToString()):
        with pytest.raises(Exception, match=r"(?i)opset 99"):
            ort_recurrent.InferenceSession(given)


@pytest.mark.parametrize("way", ["memory", "folder"])
def test_external_data_that_the_options_supply(tmp_path, way):
    other = TENSORS | {"R": -TENSORS["R"]}
    for name, tensors in (("own", TENSORS), ("other", other)):
        (tmp_path / name).mkdir()
        model, _ = standard_model("LSTM", tensors, hidden_size=5)
        path = tmp_path / name / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, location="data", size_threshold=0)
    settings, data = options(), (tmp_path / "other/data").read_bytes()
    if way == "memory":
        settings.add_external_initializers_from_files_in_memory(["data"], [data], [len(data)])
    else:
        key = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(key, str(tmp_path / "other"))
    expected = ort.InferenceSession(tmp_path / "own/model.onnx", settings).run(None, FEEDS)
    session = ort_recurrent.InferenceSession(tmp_path / "own/model.onnx", settings)
    assert_close(session.run(None, FEEDS), expected)


def test_options_taken_from_a_session(tmp_path):
    taken = ort_recurrent.InferenceSession(MODEL).get_session_options()
    assert loaded_ops(tmp_path, settings=taken) == ["LSTMSequence"]


def test_threads_may_share_options(tmp_path):
    settings = options()
    settings.enable_profiling = True
    settings.profile_file_prefix = str(tmp_path / "profile")

    def profile(_):
        return ort_recurrent.InferenceSession(MODEL, settings).end_profiling()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(profile, range(40)))


GLOBAL_POOL = """
import sys, onnxruntime as ort, ort_recurrent
ort.capi._pybind_state.set_global_thread_pool_sizes(2, 1)
options = ort.SessionOptions()
options.use_per_session_threads = False
options.optimized_model_filepath = sys.argv[2]
ort_recurrent.InferenceSession(sys.argv[1], options)
from ort_recurrent.base.probe_options import probe_options
ort.InferenceSession(sys.argv[1], probe_options())
"""


def test_the_global_thread_pool(tmp_path):
    given, seen = tmp_path / "model.onnx", tmp_path / "seen.onnx"
    onnx.save(MODEL, given)
    subprocess.run([sys.executable, "-c", GLOBAL_POOL, given, seen], check=True)
    assert ops_in(onnx.load(seen)) == ["LSTMSequence"]


@pytest.mark.parametrize("profiles", [False, True])
@pytest.mark.parametrize("is_external", [False, True])
def test_weights_that_the_options_replace_are_honoured(tmp_path, log, profiles, is_external):
    settings, other = options(), -TENSORS["R"]
    settings.enable_profiling = profiles
    settings.profile_file_prefix = str(tmp_path / "profile")
    value, model = ort.OrtValue.ortvalue_from_numpy(other), copy.deepcopy(MODEL)
    if is_external:
        (tensor,) = (each for each in model.graph.initializer if each.name == "R")
        onnx.external_data_helper.set_external_data(tensor, "absent")
        tensor.ClearField("raw_data")
        settings.add_external_initializers(["R"], [value])
    else:
        settings.add_initializer("R", value)
    actual = ort_recurrent.InferenceSession(model, settings).run(None, FEEDS)
    assert_close(actual, oracle.run("LSTM", TENSORS | {"R": other}, {}))
    assert "the options supply weights" in log.text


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
    monkeypatch.setattr("ort_recurrent.compiler.editing.editor.FORMAT_VERSION", 99)
    with pytest.warns(UserWarning, match="left the model as it is"):
        session = ort_recurrent.InferenceSession(MODEL)
    assert_close(session.run(None, FEEDS), EXPECTED)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("directoin", "unknown attribute 'directoin'"), ("format_version", "upgrade")],
)
def test_our_own_ops_attributes_are_checked(name, expected):
    model = ort_recurrent.rewrite(MODEL)
    model.graph.node[0].attribute[-1].CopyFrom(onnx.helper.make_attribute(name, 99))
    with pytest.raises(ValueError, match=f"node 'cell'.*{expected}"):
        ort_recurrent.InferenceSession(model)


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
def test_weights_that_have_no_effect_say_so(gpu_build):
    with pytest.warns(UserWarning, match="weights='int8' has no effect: a provider other"):
        ort_recurrent.InferenceSession(MODEL, providers=gpu_build, weights="int8")


def test_a_rewritten_model_streams_without_onnx(tmp_path):
    path = tmp_path / "frames.onnx"
    onnx.save(ort_recurrent.make_streamable(ROOT / "examples/tagger.onnx"), path)
    script = """
import importlib, pkgutil, sys
sys.modules["onnx"] = sys.modules["onnx_ir"] = None  # importing them now fails
import numpy as np
from ort_recurrent import Stream, runtime
for module in pkgutil.walk_packages(runtime.__path__, "ort_recurrent.runtime."):
    if not module.name.endswith("hosts.child"):  # which is there to run the graph pass
        importlib.import_module(module.name)
stream = Stream(runtime.sessions.session.UnchangedSession(sys.argv[1]))
print(len(stream.step({"features": np.ones((3, 1, 16), np.float32)})["scores"]))
"""
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == "3"

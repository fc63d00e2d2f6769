"""`patch` and `unpatch`, as the code of others meets them."""

import logging
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnxruntime as ort
import pytest
from onnxruntime import InferenceSession as ImportedBefore

import oracle
import ort_recurrent
from graphs import ops_in
from helpers import ROOT, assert_close, assert_identical, options
from lstm_session import FEEDS, through_extensions
from ort_recurrent.runtime.session_options import config_entry
from starts import Lstm, is_rewritten, negation, output_of, python

LSTM = Lstm()
DATA = LSTM.model.SerializeToString()


class Subclass(ort.InferenceSession):
    def __init__(self, model):
        super().__init__(model, providers=["CPUExecutionProvider"])


@pytest.fixture(autouse=True)
def patched():
    ort_recurrent.patch()
    yield
    ort_recurrent.unpatch()


@pytest.mark.parametrize("kind", [ImportedBefore, Subclass])
def test_classes_from_before_the_patch(kind, tmp_path):
    path = LSTM.save(tmp_path / "model.onnx")
    for model in (path, str(path), DATA):
        session = kind(model)
        assert type(session) is kind and isinstance(session, ort.InferenceSession)
        assert is_rewritten(session)
        assert_close(session.run(None, LSTM.feeds), LSTM.expected)
    assert kind(path)._model_path == str(path)  # libraries copy the file that this names


def test_our_op_is_what_runs(tmp_path):
    settings = options()
    settings.enable_profiling, settings.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(DATA, settings)
    session.run(None, LSTM.feeds)
    session.end_profiling()
    (profile,) = tmp_path.iterdir()
    assert "LSTMSequence" in profile.read_text()


def test_repeating_nesting_and_ending():
    ort_recurrent.patch()
    with ort_recurrent.patch(weights="int8"):
        small = ort.InferenceSession(DATA)
    full = ort.InferenceSession(DATA)
    ort_recurrent.unpatch()
    ort_recurrent.unpatch()
    assert not is_rewritten(ort.InferenceSession(DATA))
    with pytest.raises(KeyError), ort_recurrent.patch():
        raise KeyError
    assert not is_rewritten(ort.InferenceSession(DATA))
    for session, weights in ((small, "int8"), (full, None)):
        direct = ort_recurrent.InferenceSession(DATA, weights=weights)
        assert_identical(session.run(None, LSTM.feeds), direct.run(None, LSTM.feeds))


@pytest.mark.parametrize("keep_float", ["cell", ["cell"]])
def test_keep_float_is_a_name_or_several(keep_float):
    settings = {"weights": "int8", "keep_float": keep_float}
    ort_recurrent.patch(**settings)
    for session in (ort.InferenceSession(DATA), ort_recurrent.InferenceSession(DATA, **settings)):
        assert is_rewritten(session)
        assert_close(session.run(None, LSTM.feeds), LSTM.expected)


def test_an_unknown_weight_type_is_refused_at_once():
    with pytest.raises(ValueError, match="weights must be one of"):
        ort_recurrent.patch(weights="int3")


def test_threads_patch_and_share_options():
    ort_recurrent.unpatch()
    settings = options()

    def load(_):
        with ort_recurrent.patch():
            return ort.InferenceSession(DATA, settings)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(is_rewritten, pool.map(load, range(12))))
    assert not is_rewritten(ort.InferenceSession(DATA))


def test_our_own_class_rewrites_once(passes):
    assert is_rewritten(ort_recurrent.InferenceSession(DATA))
    assert len(passes) == 1


def test_our_class_may_take_the_place_of_orts(monkeypatch):
    ort_recurrent.unpatch()
    monkeypatch.setattr(ort, "InferenceSession", ort_recurrent.InferenceSession)
    assert_close(ort.InferenceSession(DATA, options()).run(None, LSTM.feeds), LSTM.expected)


def test_nothing_is_registered_for_a_model_with_nothing_to_gain():
    settings = options()
    ort.InferenceSession(negation().SerializeToString(), settings)
    ort.InferenceSession(DATA, settings)  # nor on options that may serve such a model next
    assert config_entry(settings, "ort_recurrent.registered") is None


def test_options_taken_from_a_session_serve_any_model(capfd):
    taken = ort.InferenceSession(DATA).get_session_options()
    ort_recurrent.unpatch()
    ort.InferenceSession(ROOT / "tests/stored/v1/iterator.int8.onnx", ort_recurrent.enable(taken))
    assert not capfd.readouterr().err


def test_the_programs_own_ops_are_kept():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    (model, expected), settings = through_extensions(), options()
    settings.register_custom_ops_library(library)
    session = ort.InferenceSession(model.SerializeToString(), settings)
    assert is_rewritten(session)
    assert_close(session.run(None, FEEDS), expected)


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_another_provider_gets_the_original(monkeypatch, passes):
    providers, settings = ["CUDAExecutionProvider", "CPUExecutionProvider"], options()
    monkeypatch.setattr(ort, "get_available_providers", lambda: providers)
    session = ort.InferenceSession(DATA, settings, providers)
    assert not passes and config_entry(settings, "ort_recurrent.registered") is None
    session.set_providers(providers[1:])
    assert is_rewritten(session)
    session.set_providers(providers)
    assert not is_rewritten(session)
    assert_close(session.run(None, LSTM.feeds), LSTM.expected)


def test_a_model_that_the_program_saves_opens_without_us(tmp_path):
    settings = options()
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    ort.InferenceSession(DATA, settings)
    assert ops_in(onnx.load(tmp_path / "saved.onnx")) == ["LSTM"]


@pytest.mark.parametrize("profiles", [False, True])
def test_weights_in_the_options_beat_a_cached_model(tmp_path, cache, profiles):
    path, settings, other = LSTM.save(tmp_path / "model.onnx"), options(), -LSTM.tensors["R"]
    ort.InferenceSession(path)
    settings.enable_profiling, settings.profile_file_prefix = profiles, str(tmp_path / "profile")
    value = ort.OrtValue.ortvalue_from_numpy(other)
    settings.add_initializer("R", value)
    actual = ort.InferenceSession(path, settings).run(None, LSTM.feeds)
    assert_close(actual, oracle.run("LSTM", LSTM.tensors | {"R": other}, {}))


def test_a_model_that_was_rewritten_before_opens():
    data = ort_recurrent.rewrite(LSTM.model).SerializeToString()
    assert_close(ort.InferenceSession(data).run(None, LSTM.feeds), LSTM.expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("compiler.editing.editor.FORMAT_VERSION", 99),
        ("compiler.pipeline.restructure", None),
        ("runtime.cache.rewrites.key_of", None),
        ("runtime.library.get_library_path", lambda: "absent.so"),
    ],
)
def test_no_fault_of_ours_stops_a_model(monkeypatch, caplog, capsys, target, value):
    monkeypatch.setattr(f"ort_recurrent.{target}", value)
    session = ort.InferenceSession(DATA, options())
    assert not is_rewritten(session)
    assert_close(session.run(None, LSTM.feeds), LSTM.expected)
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert not capsys.readouterr().out


@pytest.mark.parametrize("model", ["missing.onnx", b"not a model", b"", DATA[:-9000], 3], ids=type)
def test_errors_are_orts_own(model):
    with pytest.raises(Exception) as ours:
        ort.InferenceSession(model)
    ort_recurrent.unpatch()
    with pytest.raises(ours.type) as theirs:
        ort.InferenceSession(model)
    assert str(ours.value) == str(theirs.value)


def test_importing_the_package_imports_nothing_else():
    code = """
import sys, numpy, onnxruntime
before = set(sys.modules)
import ort_recurrent
print(*set(sys.modules) - before)
"""
    assert output_of(python(code)) == "ort_recurrent"

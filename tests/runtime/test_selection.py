"""`only` and `skip`, which choose the models that a patch rewrites."""

from pathlib import Path

import onnxruntime as ort
import pytest

import ort_recurrent
from helpers import assert_identical
from ort_recurrent import patch, status
from session_models import CPU
from starts import Lstm, is_rewritten

LSTM = Lstm()
DATA = LSTM.model.SerializeToString()


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A model below a working folder whose name would be a pattern."""
    (home := tmp_path / "app[1]").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    return LSTM.save(home / "voices/vad.onnx")


def takes(model, **patterns):
    with patch(**patterns):
        session = ort.InferenceSession(model)
    assert status(session).kind == ("rewritten" if is_rewritten(session) else "skipped")
    return is_rewritten(session)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        *((each, True) for each in ("vad.onnx", "va?.*", "*.onnx", "*voices*", "voices/*", "*")),
        *((each, True) for each in ("./voices/*", "./*.onnx", "../*/vad.onnx", "~/voices/*")),
        *((each, False) for each in ("vad", "ad.onnx", "voi*", "./vad.onnx", "/voices/*")),
        ("<bytes>", False),
    ],
)
def test_a_pattern_matches_however_the_path_is_spelled(path, pattern, matches):
    for model in (path, "voices/vad.onnx", "./voices/../voices/vad.onnx"):
        assert takes(model, only=[pattern]) == matches
        assert takes(model, skip=[pattern]) != matches


def test_one_pattern_needs_no_collection(path):
    for pattern in (path, str(path), Path("voices/vad.onnx"), {path}, iter(["vad.onnx"])):
        assert not takes(path, skip=pattern)
    assert takes(path, skip="*.bin")  # as letters, its star would match


def test_bytes_have_a_path_of_their_own():
    assert takes(DATA, only="<bytes>") and takes(DATA, skip="*.onnx")
    assert not takes(DATA, skip="<bytes>") and not takes(DATA, only="*.onnx")


def test_a_link_matches_by_either_name(path):
    Path("link.onnx").symlink_to(path)
    assert takes("link.onnx", only="link.onnx") and takes("link.onnx", only="vad.onnx")


def test_skip_comes_before_only_and_costs_nothing(path, cache, passes):
    with patch(only="*.onnx", skip=["other", "vad.*"]):
        session = ort.InferenceSession(path)
    assert str(status(session)) == "left as it is: it matches 'vad.*' in skip"
    assert not passes and not cache.exists()
    stock = ort.InferenceSession(path)
    assert_identical(session.run(None, LSTM.feeds), stock.run(None, LSTM.feeds))


def test_a_change_of_folder_changes_no_choice(path, monkeypatch):
    LSTM.save(path.parent / "voices/vad.onnx")
    with patch(skip="./voices/vad.onnx"):
        session = ort.InferenceSession("voices/vad.onnx")
        monkeypatch.chdir("voices")
        assert not is_rewritten(ort.InferenceSession("vad.onnx"))
        assert is_rewritten(ort.InferenceSession("voices/vad.onnx"))
    session.set_providers(CPU)
    assert status(session).kind == "skipped" and not is_rewritten(session)


def test_the_latest_patch_decides_and_our_class_ignores_it(path):
    with patch(skip="*"):
        assert takes(path)
        assert is_rewritten(ort_recurrent.InferenceSession(path))
        assert not is_rewritten(ort.InferenceSession(path))


@pytest.mark.parametrize(("patterns", "error"), [("", ValueError), ([3], TypeError)])
def test_a_bad_pattern_makes_no_patch(patterns, error):
    with pytest.raises(error):
        patch(only=patterns)
    assert status(ort.InferenceSession(DATA)).kind == "stock"

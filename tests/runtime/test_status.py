"""`status`, for each way to start a session and each way that a start can end."""

import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, gru_step
from helpers import options
from ort_recurrent import status
from ort_recurrent.cli import main
from ort_recurrent.runtime.cache import rewrites
from session_models import CPU, both_ways, patched, save
from starts import Lstm, negation, output_of, python

DATA = Lstm().model.SerializeToString()


@pytest.fixture
def path(tmp_path):
    """A cell and a layer, which are compiled, and a node that is not."""
    g = Graph()
    x, h = g.input("x", g.random(1, 3), [1, 3]), g.input("h", g.random(1, 4), [1, 4])
    state = gru_step(g, g.Sin(x), h, 3, 4)
    return save(g.model(state, g.NonZero(state)), tmp_path / "cell.onnx")


@both_ways
def test_a_rewritten_model_has_what_inspect_says(open_ours, path, cache, capsys):
    first, second = (status(open_ours(path)) for _ in range(2))
    assert (first.summary, second.summary) == ("rewritten", "rewritten (from the cache)")
    assert first.is_rewritten and first.details == second.details
    *decisions, program, left = first.details
    assert decisions == [str(each) for each in ort_recurrent.explain(path)] != []
    assert "1 Sin" in program and left.startswith("1 NonZero left to ONNX Runtime: ")
    assert main(["inspect", path]) == 0
    assert left.partition(": ")[2][:20] in capsys.readouterr().out
    assert str(first).split("\n  ") == ["rewritten", *first.details]


@pytest.mark.parametrize("kind", ["ort", "ort_recurrent"])
def test_a_start_from_the_cache_needs_no_onnx(kind, path, cache):
    code = f"""
import sys, onnxruntime as ort, ort_recurrent
ort_recurrent.patch()
print(ort_recurrent.status({kind}.InferenceSession(sys.argv[1])), "onnx" in sys.modules)
"""
    first, second = (output_of(python(code, path)) for _ in range(2))
    assert "NonZero" in first
    expected = first.replace("rewritten", "rewritten (from the cache)", 1)
    assert second == expected.removesuffix("True") + "False"


@both_ways
def test_set_providers_keeps_the_details(open_ours, path):
    session = open_ours(path)
    before = status(session)
    session.set_providers(CPU)
    assert status(session).is_rewritten and status(session).details == before.details


@both_ways
def test_nothing_to_gain(open_ours, tmp_path, cache):
    path = save(negation(), tmp_path / "negation.onnx")
    for found in (status(open_ours(path)) for _ in range(2)):
        assert (found.kind, found.is_rewritten) == ("no gain", False)
        assert str(found) == "left as it is: it has nothing left to rewrite"


def test_an_obstacle(tmp_path):
    settings = options()
    settings.optimized_model_filepath = str(tmp_path / "saved.onnx")
    found = status(patched(DATA, settings))
    assert found.kind == "obstacle" and "save the optimised model" in found.reason


def test_a_fault_is_safe_to_print(monkeypatch):
    def fail(*_):
        raise ArithmeticError("bad\x1b[2J")

    monkeypatch.setattr(rewrites, "run_pass", fail)
    found = status(patched(DATA))
    assert found.kind == "fault" and str(found).endswith("ArithmeticError: bad\\x1b[2J")


def test_a_stock_session_stays_one_under_a_later_patch():
    session = ort.InferenceSession(DATA)
    with ort_recurrent.patch():
        session.set_providers(CPU)
        assert status(session).kind == "stock" and "no patch" in str(status(session))


def test_a_session_that_is_made_anew_forgets_its_status():
    session = patched(DATA)
    session.__init__(DATA)
    assert status(session).kind == "stock"


def test_only_a_session_has_a_status():
    with pytest.raises(TypeError, match="but got str"):
        status("model.onnx")

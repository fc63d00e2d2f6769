"""How the pass gives up: on ops that are too new, on nodes that are not valid, and on its bugs."""

import onnx
import pytest

import ort_recurrent
from graphs import Graph, check_rewrite
from helpers import assert_close, rewritten, stock
from ort_recurrent.base import state_metadata
from ort_recurrent.base.messages import InternalErrorWarning
from ort_recurrent.compiler.ops.table import RECORDS, Op


def scan_of(step, opset=17):
    g = Graph()
    h, x = g.input("h", g.random(2, 4)), g.input("x", g.random(5, 2, 4))
    return g, g.model(*g.scan(lambda b, s, e: [step(b, b.Add(s, e))], [h], [x], 0), opset=opset)


def our_records(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "ort_recurrent"]


@pytest.mark.parametrize("rule", ["shapes", "lower"])
@pytest.mark.parametrize("error", [AttributeError, IndexError, KeyError, TypeError, ValueError])
def test_a_bug_in_a_rule_gives_one_warning_and_the_model_runs(monkeypatch, rule, error):
    def faulty(*_):
        raise error("typo")

    g, model = scan_of(lambda b, v: b.Sin(v))
    monkeypatch.setattr(RECORDS["Sin"], rule, faulty)
    with pytest.warns(InternalErrorWarning, match=error.__name__) as warnings:
        session = rewritten(model)
    assert len(warnings) == 1
    assert_close(session.run(None, g.feeds), stock(model).run(None, g.feeds))
    with pytest.raises(InternalErrorWarning):  # as the suite is configured
        ort_recurrent.rewrite(model)


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda b, v: b.Tan(v), "Tan"),
        (lambda b, v: b.Elu(v, beta=1.0), "unknown attribute 'beta'"),
        (lambda b, v: b.Elu(v, alpha="one"), "wrong type"),
        (lambda b, v: b.Add(v), "wrong number of inputs"),
        (lambda b, v: b.Concat(v, v), "lacks the attribute 'axis'"),
    ],
)
def test_the_log_says_why_a_model_is_left(caplog, step, reason):
    caplog.set_level("INFO", "ort_recurrent")
    _, model = scan_of(step)
    assert ort_recurrent.rewrite(model) == model
    (message,) = our_records(caplog)
    assert reason in message


def test_the_log_says_when_nothing_is_recurrent(caplog):
    caplog.set_level("INFO", "ort_recurrent")
    g = Graph()
    ort_recurrent.rewrite(g.model(g.Relu(g.input("x", g.random(2)))))
    (message,) = our_records(caplog)
    assert "nothing left to rewrite" in message


@pytest.mark.parametrize(("opset", "stays"), [(17, False), (18, True)])
def test_an_op_that_changed_after_the_newest_opset_stays(monkeypatch, opset, stays):
    monkeypatch.setattr(Op, "newest_opset", 17)
    g, model = scan_of(lambda b, v: b.Add(v, b.ReduceMax(v)), opset)
    assert ("Scan" in check_rewrite(model, g.feeds)) == stays
    (decision,) = ort_recurrent.explain(model)
    assert ("changed in opset 18" in (decision.reason or "")) == stays


def test_an_unchanged_op_of_a_newer_opset_is_compiled(monkeypatch):
    monkeypatch.setattr(Op, "newest_opset", 17)
    g, model = scan_of(lambda b, v: b.Sin(v), opset=18)
    assert "Scan" not in check_rewrite(model, g.feeds)


def test_an_opset_that_onnx_does_not_describe_stays():
    _, model = scan_of(lambda b, v: b.Sin(v), opset=99)
    assert ort_recurrent.rewrite(model) == model
    assert "opset, 99" in ort_recurrent.explain(model)[0].reason


def test_damaged_metadata_is_the_models_fault():
    g = Graph()
    x, h = g.input("x", g.random(1, 1, 4), [1, 1, 4]), g.input("h", g.random(1, 1, 4), [1, 1, 4])
    weights = g.weights(1, 12, 4), g.weights(1, 12, 4)
    model = g.model(g.GRU(x, *weights, "", "", h, hidden_size=4, outputs=2)[1])
    onnx.helper.set_model_props(model, {state_metadata.KEY: "["})
    assert "is damaged" in ort_recurrent.explain(model)[0].reason

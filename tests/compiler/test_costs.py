"""The cost model's counts, and what is decided by them. No test depends on the fitted prices."""

import sys

import pytest

import ort_recurrent
from graphs import Graph, check_rewrite
from internals import analyse
from ort_recurrent.compiler import costs, policy
from ort_recurrent.compiler.costs import Work
from ort_recurrent.compiler.pipeline import compile_model


@pytest.fixture
def set_prices(monkeypatch):
    def set_prices(in_ort, in_a_program):
        monkeypatch.setattr(costs, "IN_ORT", in_ort)
        monkeypatch.setattr(costs, "IN_A_PROGRAM", in_a_program)

    return set_prices


def work_of_first(model):
    analysed, facts = analyse(model)
    return costs.work_of(facts, analysed.graph[0])


def tagger(*widths):
    """Return a GRU over a sequence, and then a layer of each width."""
    g = Graph()
    x = g.input("x", g.random(5, 2, 4), [5, 2, 4])
    y, inputs = g.Squeeze(g.GRU(x, g.weights(1, 24, 4), g.weights(1, 24, 8), hidden_size=8), [1]), 8
    for width in widths:
        y, inputs = g.Tanh(g.MatMul(g.Relu(y), g.weights(inputs, width))), width
    return g, g.model(y)


def reasons_of(model):
    return {each.op: each.reason for each in compile_model(model).left}


def test_a_product_counts_its_idle_lanes_and_a_free_size_as_typical():
    g, rows = Graph(), costs.TYPICAL_SIZE
    y = g.MatMul(g.input("x", g.random(2, 10), [None, 10]), g.weights(10, costs.LANES - 1))
    work = work_of_first(g.model(y))
    assert (work.products, work.idle_lanes) == (rows * 10 * (costs.LANES - 1), rows * 10)


def test_a_depthwise_convolution_is_no_product():
    g = Graph()
    y = g.Conv(g.input("x", g.random(1, 4, 12), [1, 4, 12]), g.weights(4, 1, 3), group=4)
    assert work_of_first(g.model(y)) == Work(
        nodes=1, sums=40, depthwise=120, windows=120, weights=12
    )


@pytest.mark.parametrize(("fixed_cost", "is_taken"), [(2000, True), (4000, False)])
def test_a_region_must_repay_its_fixed_cost(set_prices, fixed_cost, is_taken):
    set_prices(Work(nodes=1000), Work(regions=fixed_cost))
    g, model = tagger(6)
    assert ("TensorIterator" in check_rewrite(model, g.feeds)) == is_taken
    if not is_taken:
        assert "about 4.0 us, against 3.0 in ORT" in reasons_of(model)["MatMul"]


@pytest.mark.parametrize(("split_cost", "stays"), [(100, True), (3000, False)])
def test_a_node_stays_if_it_loses_more_than_a_split_costs(set_prices, split_cost, stays):
    set_prices(Work(nodes=100, functions=1000), Work(regions=split_cost, products=4))
    g, model = tagger(6)
    assert ("MatMul" in check_rewrite(model, g.feeds)) == stays
    assert ("in a program it would take" in reasons_of(model).get("MatMul", "")) == stays


def test_a_step_is_one_program_at_any_price(set_prices):
    set_prices(Work(), Work(regions=1e9, nodes=1e9))
    g = Graph()
    x, h = (g.input(name, g.random(1, 4), [1, 4]) for name in ("x", "h_in"))
    new = g.Tanh(g.Add(g.Mul(x, x), h))
    assert check_rewrite(g.model(g.Relu(new), new), g.feeds) == ["TensorIterator"]


@pytest.mark.parametrize(("budget", "left"), [(1 << 20, 0), (8000, 1), (0, 2)])
def test_the_budget_goes_to_the_layers_that_gain_most_a_byte(set_prices, monkeypatch, budget, left):
    set_prices(Work(nodes=1000), Work())
    monkeypatch.setattr(policy, "WEIGHT_BUDGET", budget)
    g, model = tagger(40, 40)  # 1,152 bytes in the GRU, and then 1,280 and 6,400
    assert check_rewrite(model, g.feeds).count("MatMul") == left
    outcome = compile_model(model)
    stayed = [each for each in outcome.left if each.op == "MatMul"]
    assert all("gain more for each byte" in each.reason for each in stayed)
    assert outcome.compiled[0].ops.get("MatMul", 0) == 2 - left


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets go of mapped weights")
def test_a_session_whose_weights_are_mapped_has_no_budget(set_prices, monkeypatch, tmp_path):
    set_prices(Work(nodes=1000), Work())
    monkeypatch.setattr(policy, "WEIGHT_BUDGET", 0)
    monkeypatch.setenv("ORT_RECURRENT_CACHE", str(tmp_path / "cache"))
    _, model = tagger(40, 40)
    (path := tmp_path / "model.onnx").write_bytes(model.SerializeToString())

    def leaves_layers(given):
        status = ort_recurrent.status(ort_recurrent.InferenceSession(given))
        return "gain more for each byte" in str(status)

    assert leaves_layers(path.read_bytes()) and not leaves_layers(path)

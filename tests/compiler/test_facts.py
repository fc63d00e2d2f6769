"""Every type, shape and value that the analysis proves, against what stock ORT computes."""

import math
from collections import Counter

import numpy as np
import onnx
import pytest

from graphs import Graph
from helpers import SHARED, load_arrays, stock
from intermediates import TensorList, Tracer
from internals import AllPositive, Expr, analyse
from node_cases import ORT_ERRORS, node_cases
from ort_recurrent.compiler.graph.symbols import symbols_in

FOLDERS = sorted(
    path.parent
    for pattern in ("cases/exports/*", "cases/reports/loop_*", "models/*", "open/*/*")
    for path in SHARED.glob(f"{pattern}/inputs.npz")
    if path.with_name("model.onnx").exists()
)


def evaluate(claim, symbols):
    """Return a claim as a number or a truth, or None if it has a symbol that has not been seen."""
    if isinstance(claim, AllPositive):
        values = [evaluate(each, symbols) for each in claim.values]
        return None if None in values else all(value > 0 for value in values)
    if not isinstance(claim, Expr):
        return claim
    if not symbols_in(claim) <= symbols.keys():
        return None

    def value_of(part):
        return (
            symbols[part]
            if isinstance(part, int)
            else evaluate(part.dividend, symbols) // part.divisor
        )

    return sum(factor * math.prod(map(value_of, monomial)) for monomial, factor in claim.terms)


def learn(claim, actual, symbols):
    """A symbol takes the value that it is first seen with, and must then keep it."""
    if isinstance(claim, Expr) and len(claim.terms) == 1:
        ((monomial, factor),) = claim.terms
        if len(monomial) == 1 and factor == 1 and isinstance(monomial[0], int):
            symbols.setdefault(monomial[0], actual)
            assert monomial[0] < 0 or actual >= 0, "a size is negative"


def check_fact(fact, data, counts):
    """Check what needs no symbols. Return the other claims, each with the real number."""
    if isinstance(data, TensorList):
        assert fact.shape is None
        return []
    claims = []
    if fact.dtype is not None:
        assert fact.dtype.numpy() == data.dtype
        counts["types"] += 1
    if fact.shape is not None:
        assert len(fact.shape) == data.ndim, f"{fact.shape} is really {data.shape}"
        claims += zip(fact.shape, data.shape, strict=True)
        counts["shapes"] += 1
    if fact.constant is not None:
        assert (fact.constant.dtype, fact.constant.shape) == (data.dtype, data.shape)
        if data.dtype.kind == "f":
            rounding = 8 * np.finfo(data.dtype).eps
            np.testing.assert_allclose(fact.constant, data, rounding, rounding)
        else:
            np.testing.assert_array_equal(fact.constant, data)
    if fact.fill is not None:
        if isinstance(fact.fill, Expr | AllPositive):
            claims += [(fact.fill, each) for each in np.unique(data).tolist()]
        else:
            np.testing.assert_array_equal(data, np.full(data.shape, fact.fill, data.dtype))
    if fact.symbolic is not None:
        assert fact.symbolic.shape == data.shape
        claims += zip(fact.symbolic.flat, data.ravel().tolist(), strict=True)
    return claims


def check_facts(proto, feeds, tamper=None):
    """Return how many claims of each kind were checked."""
    model, facts = analyse(proto)
    counts = Counter()
    if tamper:
        tamper(facts(model.graph.outputs[0]))

    def visit(values, outer_symbols):
        # What is learnt in one step of a loop does not hold in the next.
        symbols, claims = dict(outer_symbols), []
        for value, data in values.items():
            try:
                claims += [(value, *pair) for pair in check_fact(facts(value), data, counts)]
            except AssertionError as error:
                raise AssertionError(f"{value.producer() or value}: {error}") from None
            counts["computed values"] += bool(value.producer()) and facts(value).load is not None
        for _, claim, actual in claims:
            learn(claim, actual, symbols)
        for value, claim, actual in claims:
            proved = evaluate(claim, symbols)
            assert proved in (None, actual), f"{value.producer()}: {proved} is really {actual}"
            counts["symbols"] += proved is not None and isinstance(claim, Expr)
        return symbols

    inputs = {value: feeds[value.name] for value in model.graph.inputs if value.name in feeds}
    Tracer(model, visit).trace(model.graph, inputs, {}, {})
    return counts


def stock_runs(model, feeds):
    """Facts hold only for runs that do not fail."""
    try:
        stock(model).run(None, feeds)
    except ORT_ERRORS:
        return False
    return True


def with_free_sizes(case):
    case = case.with_parameters_constant()
    for value in case.model.graph.input:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return case


FORMS = {
    "as it is": (lambda case: case, "shapes"),
    "constant parameters": (lambda case: case.with_parameters_constant(), "shapes"),
    "all constant": (lambda case: case.with_constants(list(case.feeds)), "computed values"),
    "free sizes": (with_free_sizes, "symbols"),
}


@pytest.mark.parametrize("form", FORMS)
def test_node_cases(form):
    change, kind = FORMS[form]
    counts, faults = Counter(), []
    for case in node_cases():
        # These spell out a function, in ops that have cases of their own.
        if "_expanded" in case.name and form != "free sizes":
            continue
        changed = change(case)
        try:
            counts += check_facts(changed.model, changed.feeds)
        except ORT_ERRORS:
            continue  # ORT lacks the op, or its type
        except AssertionError as error:
            faults.append(f"{case.name}: {error}")
    assert not faults, "\n".join(faults)
    assert counts[kind] > 300


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_shared_model(folder):
    model, feeds = onnx.load(folder / "model.onnx"), load_arrays(folder / "inputs.npz")
    if not stock_runs(model, feeds):
        pytest.skip("stock ORT fails on it")
    assert check_facts(model, feeds)["shapes"] > 0


def growing_loop():
    g = Graph()
    x = g.input("x", g.random(3, 2))

    def step(body, i, state):
        return True, body.Concat(state, x, axis=0), body.Add(i, 1)

    _, numbers = g.loop(step, g.length(x), [x])
    return g.model(numbers), g.feeds


def test_each_step_of_a_loop_is_checked():
    assert check_facts(*growing_loop())["symbols"] >= 9


@pytest.mark.parametrize(
    "tamper",
    [
        lambda fact: setattr(fact, "shape", (fact.shape[0] + 1,)),
        lambda fact: setattr(fact, "shape", ()),
        lambda fact: setattr(fact, "dtype", type(fact.dtype).FLOAT),
        lambda fact: setattr(fact, "constant", np.zeros(3, np.int64)),
        lambda fact: setattr(fact, "fill", 1),
    ],
)
def test_a_false_fact_is_caught(tamper):
    with pytest.raises(AssertionError):
        check_facts(*growing_loop(), tamper)

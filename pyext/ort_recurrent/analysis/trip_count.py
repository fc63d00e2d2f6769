"""Proving how many steps a Loop takes."""

import onnx_ir as ir

from ort_recurrent.graph.fact import FactSource
from ort_recurrent.graph.nodes import (
    Declined,
    attribute,
    made_by,
    operand,
    operands,
    optional_input,
)
from ort_recurrent.graph.symbols import AllPositive, Expr, Int, as_linear, is_older
from ort_recurrent.ops.table import COMPARISONS

_NO_LIMIT = 2**31 - 1


def _margins(facts: FactSource, condition: ir.Value | None, which: str) -> frozenset[Int]:
    """Return the values that must all be positive for the condition to hold."""
    known = True if condition is None else facts(condition).scalar
    if isinstance(known, AllPositive):
        return known.values
    if known is not True:
        raise Declined(f"its {which} depends on the data, or is not a count of steps")
    return frozenset()


def _check_bound_is_one_number(facts: FactSource, goes_on: ir.Value) -> None:
    comparison = made_by(goes_on, "Identity")
    comparison = made_by(operand(comparison) if comparison else goes_on, *COMPARISONS)
    for value in operands(comparison) if comparison else ():
        if (
            value.is_graph_input()
            and value.graph is not goes_on.graph
            and facts(value).rank is None
        ):
            raise Declined(
                f"its entry and its exit do not both read {value.name!r}, which may have any shape"
            )


def _at_least(a: Int, b: Int) -> bool:
    difference = a - b
    return isinstance(difference, int) and difference >= 0


def trip_count(facts: FactSource, node: ir.Node) -> Int:
    """Return the number of steps, which means none if it is negative."""
    iteration = facts.loops[node].iteration
    given = optional_input(node, 0)
    most = None if given is None else facts(given).scalar
    if given is not None and not isinstance(most, int | Expr):
        raise Declined("its trip count is not known to be one integer")
    limits: list[Int] = [] if most is None or _at_least(most, _NO_LIMIT) else [most]
    goes_on = attribute(node, "body").outputs[0]
    _check_bound_is_one_number(facts, goes_on)
    for margin in _margins(facts, goes_on, "exit"):
        slope, rest = as_linear(margin, iteration) or (0, 0)
        if slope != -1 or not is_older(rest, iteration):
            raise Declined("its exit is not a count of steps")
        limits.append(rest + 1)
    steps = next((a for a in limits if all(_at_least(b, a) for b in limits)), None)
    if steps is None or _at_least(steps, _NO_LIMIT):
        raise Declined("it has no single bound on its steps")
    entry = _margins(facts, optional_input(node, 1), "entry")
    # The exit is tested after a step, so something else must stop the first.
    stops_first = steps == most or steps in entry or _at_least(steps, 1)
    if not stops_first or not all(_at_least(margin, steps) for margin in entry):
        raise Declined("its entry and its exit do not count the same steps")
    return steps

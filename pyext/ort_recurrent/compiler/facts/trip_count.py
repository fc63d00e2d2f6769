"""Proving how many steps a Loop takes, or can take."""

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from ort_recurrent.compiler.facts.dead_ends import branch_for
from ort_recurrent.compiler.graph.fact import INTEGERS, FactSource
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import Declined, attribute, made_by, operand, optional_input
from ort_recurrent.compiler.graph.symbols import (
    AllPositive,
    Expr,
    Int,
    as_linear,
    is_older,
    ordered_terms,
    symbols_in,
)

_NO_LIMIT = 2**31 - 1
# A larger constant is there to catch a loop that has run away, and is no real bound.
_MODEST_COUNT = 1 << 16


@dataclass(frozen=True)
class Steps:
    most: Int  # a negative number means none
    may_end_early: bool


class _Implied(NamedTuple):
    """What must be so for a condition to hold."""

    margins: set[Int]  # all positive
    conditions: set[tuple[ir.Value, bool]]
    margins_suffice: bool


def _implied_by(facts: FactSource, condition: ir.Value | None) -> _Implied:
    """Return what must be so if the condition holds, following Not, And, Or and If."""
    margins: set[Int] = set()
    is_enough = True
    pending, seen = [] if condition is None else [(condition, True)], set()
    while pending:
        value, wanted = pending.pop()
        value, known = facts.source(value), facts(value).scalar
        if known is wanted or (value, wanted) in seen:
            continue
        seen.add((value, wanted))
        if isinstance(known, AllPositive) and (wanted or len(known.values) == 1):
            margins |= known.values if wanted else {1 - margin for margin in known.values}
        elif node := made_by(value, "Not"):
            pending.append((operand(node), not wanted))
        elif node := made_by(value, "And" if wanted else "Or"):
            pending += [(operand(node, 0), wanted), (operand(node, 1), wanted)]
        elif parts := _only_way_through_if(facts, value, wanted):
            # TorchScript writes `a and b` as `b if a else False`.
            pending += parts
        else:
            is_enough = False
    return _Implied(margins, seen, is_enough)


def _only_way_through_if(
    facts: FactSource, value: ir.Value, wanted: bool
) -> list[tuple[ir.Value, bool]]:
    if node := made_by(value, "If"):
        index = list(node.outputs).index(value)
        for taken in (True, False):
            if facts(branch_for(node, not taken).outputs[index]).scalar is (not wanted):
                return [(operand(node), taken), (branch_for(node, taken).outputs[index], wanted)]
    return []


def _at_least(a: Int, b: Int) -> bool:
    difference = a - b
    return isinstance(difference, int) and difference >= 0


def given_count(facts: FactSource, node: ir.Node) -> Int | None:
    given = optional_input(node, 0)
    count = None if given is None else facts(given).scalar
    return count if isinstance(count, int | Expr) else None


def counted_steps(facts: FactSource, node: ir.Node) -> Steps:
    """Return the steps that the trip count and the counters allow, or raise Declined."""
    iteration, most = facts.loops[node].iteration, given_count(facts, node)
    if optional_input(node, 0) is not None and most is None:
        raise Declined("its trip count is not known to be one integer")
    limits: list[Int] = [] if most is None or _at_least(most, _NO_LIMIT) else [most]
    margins, _, only_counts = _implied_by(facts, attribute(node, "body").outputs[0])
    for margin in margins:
        slope, rest = as_linear(margin, iteration) or (0, 0)
        if slope == -1 and is_older(rest, iteration):
            limits.append(rest + 1)
        else:
            only_counts = False
    steps = next((a for a in limits if all(_at_least(b, a) for b in limits)), None)
    if steps is None or _at_least(steps, _NO_LIMIT):
        raise Declined("it has no single bound on its steps")
    entry, _, entry_only_counts = _implied_by(facts, optional_input(node, 1))
    # The exit is tested after a step, so something else must stop the first.
    stops_first = steps == most or steps in entry or _at_least(steps, 1)
    if not (stops_first and entry_only_counts and all(_at_least(m, steps) for m in entry)):
        raise Declined("its entry and its exit do not count the same steps")
    return Steps(steps, may_end_early=not only_counts)


def trip_count(facts: FactSource, node: ir.Node) -> Int:
    """Return the number of steps, which means none if it is negative."""
    steps = counted_steps(facts, node)
    if steps.may_end_early:
        raise Declined("its exit depends on the data")
    return steps.most


def _is_modest(count: Int) -> bool:
    """Return whether only tensors' sizes, and no run-time number, can make it large."""
    is_from_sizes = all(symbol > 0 for symbol in symbols_in(count))
    return is_from_sizes and all(factor <= _MODEST_COUNT for _, factor in ordered_terms(count))


def step_bounds(facts: FactSource, node: ir.Node) -> list[Int]:
    """Return numbers that the steps cannot exceed, unless there is only one step."""
    iteration, most = facts.loops[node].iteration, given_count(facts, node)
    implied = _implied_by(facts, attribute(node, "body").outputs[0])
    bounds = [] if most is None else [most]
    # Symbols that grow in each step that is not the last, with their least first values.
    growing = [(iteration, 0), *_growing_while_it_goes_on(facts, node, implied)]
    for margin in implied.margins:
        for symbol, first in growing:
            slope, rest = as_linear(margin, symbol) or (0, 0)
            if slope < 0 and is_older(rest, iteration):
                bounds.append(rest + slope * first + 1)
    return bounds


def _growing_while_it_goes_on(
    facts: FactSource, node: ir.Node, implied: _Implied
) -> list[tuple[Expr, Int]]:
    """Find carried integers that grow in just the branch that lets the loop go on.

    Return the symbol of each one's next value, with the least that this is in the first step.
    """
    found = []
    for state in LoopNode(node).states():
        given, inner, result = state.initial, state.inner, state.next
        value = facts.source(result)
        while choice := made_by(value, "If"):
            condition = facts.source(operand(choice))
            taken = [each for each in (True, False) if (condition, each) in implied.conditions]
            if not taken:
                break
            index = list(choice.outputs).index(value)
            value = facts.source(branch_for(choice, taken[0]).outputs[index])
        first, before, after = (facts(each).scalar for each in (given, inner, value))
        symbol, is_integer = facts(result).scalar, facts(inner).dtype in INTEGERS
        are_known = is_integer and isinstance(first, int) and isinstance(after, Expr)
        if are_known and facts(facts.source(result)).is_opaque and _at_least(after, before + 1):
            found.append((symbol, first + 1))
    return found


def is_bounded(facts: FactSource, node: ir.Node) -> bool:
    """Return whether the size of a tensor, or a modest constant, limits the steps."""
    return any(map(_is_modest, step_bounds(facts, node)))


def tests_first_step(facts: FactSource, node: ir.Node, condition: ir.Value) -> bool | None:
    """Return the condition's value in the first step, if all later steps have the opposite."""
    iteration, known, wanted = facts.loops[node].iteration, facts(condition).scalar, True
    if known in (AllPositive(frozenset({iteration})), AllPositive(frozenset({1 - iteration}))):
        return iteration not in known.values
    condition = facts.source(condition)
    while negation := made_by(condition, "Not"):
        condition, wanted = facts.source(operand(negation)), not wanted
    if equal := made_by(condition, "Equal"):
        a, b = (facts(operand(equal, i)).scalar for i in range(2))
        if isinstance(a, int | Expr) and isinstance(b, int | Expr) and iteration in (a - b, b - a):
            return wanted
    return None

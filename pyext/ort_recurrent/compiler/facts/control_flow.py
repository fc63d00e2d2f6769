"""Find the facts inside and after If, Loop and Scan. Those of a carried value hold by induction."""

import contextlib
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.facts.dead_ends import branch_for, decided_branch, required_condition
from ort_recurrent.compiler.facts.trip_count import given_count, trip_count
from ort_recurrent.compiler.graph.fact import (
    INTEGERS,
    Fact,
    FactFinder,
    LoopFacts,
    constant_fact,
    object_array,
)
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    attribute,
    made_by,
    op_of,
    operand,
    operands,
    subgraphs,
)
from ort_recurrent.compiler.graph.symbols import Expr, Int, is_older, is_size, new_size
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.wrapping import is_worth_keeping

# Each level of nesting multiplies the rounds of induction, so deeper ones assume nothing.
_MAX_INDUCTION_DEPTH = 3


def infer(facts: FactFinder, node: ir.Node) -> list[Fact]:
    was_tentative = facts.is_tentative
    facts.depth += 1
    try:
        if op_of(node) == "If":
            return _if(facts, node)
        facts.is_tentative = True  # induction starts from a guess
        if op_of(node) == "Loop":
            return _loop(facts, node)
        if op_of(node) == "Scan" and facts.opset >= 9:
            return _scan(facts, node)
        for graph in subgraphs(node):
            facts.add_graph(graph, [Fact() for _ in graph.inputs])
        return []
    finally:
        facts.depth -= 1
        facts.is_tentative = was_tentative


def _if(facts: FactFinder, node: ir.Node) -> list[Fact]:
    mark = new_size()
    outputs = [facts.add_graph(graph, []) for graph in subgraphs(node)]
    branch = decided_branch(facts, node)
    if branch is None and not facts.is_tentative and node not in facts.required_conditions:
        required = required_condition(facts, node)
        if required is not None:
            facts.required_conditions[node] = required
    if branch is None and node in facts.required_conditions:
        branch = branch_for(node, facts.required_conditions[node])
    if branch is None:
        return [_either(a, b, mark) for a, b in zip(*outputs, strict=True)]
    return [Fact(facts(value).dtype, facts(value).shape) for value in branch.outputs]


def _either(a: Fact, b: Fact, mark: Expr) -> Fact:
    """Return what holds for both, in symbols that are older than ``mark`` or new."""
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return Fact(a.dtype)
    dims = zip(a.shape, b.shape, strict=True)
    return Fact(a.dtype, tuple(p if p == q and is_older(p, mark) else new_size() for p, q in dims))


def _induct(
    facts: FactFinder,
    initial: list[Fact],
    fixed: dict[int, Fact],
    run_body: Callable[[list[Fact]], list[Fact]],
    mark: Expr,
) -> list[Fact]:
    """Assume that each state keeps its first shape, and weaken that until a step preserves it."""
    is_too_deep = facts.depth > _MAX_INDUCTION_DEPTH
    shapes = [None if is_too_deep else fact.shape for fact in initial]
    while True:
        assumed = [fixed.get(i) or Fact(initial[i].dtype, shape) for i, shape in enumerate(shapes)]
        before = list(shapes)
        for i, (shape, after) in enumerate(zip(before, run_body(assumed), strict=False)):
            if i in fixed or shape is None:
                continue
            if after.shape is None or after.rank != len(shape):
                shapes[i] = None
            else:
                pairs = zip(shape, after.shape, strict=True)
                shapes[i] = tuple(
                    p if p == q or not is_older(p, mark) else new_size() for p, q in pairs
                )
        if shapes == before:
            return [Fact(fact.dtype, fact.shape) for fact in assumed]


def _stacked(fact: Fact, steps: Int, axis: int, mark: Expr) -> Fact:
    shape = _either(fact, fact, mark).shape
    if shape is None:
        return Fact(fact.dtype)
    axis = args.positive_axis(axis, len(shape) + 1)
    return Fact(fact.dtype, (*shape[:axis], steps, *shape[axis:]))


def _past_identities(value: ir.Value) -> ir.Value:
    while node := made_by(value, "Identity"):
        value = operand(node)
    return value


def _bind_unchanged(
    facts: FactFinder, outer: list[ir.Value], inner: list[ir.Value], results: list[ir.Value]
) -> dict[int, Fact]:
    unchanged = {}
    for i, (given, carried, result) in enumerate(zip(outer, inner, results, strict=False)):
        if _past_identities(result) is carried:
            facts.carried_from[carried] = given
            unchanged[i] = facts(given)
    return unchanged


def _increment(facts: FactFinder, carried: ir.Value, result: ir.Value) -> int | None:
    """Return the constant that the body adds to ``carried``, if that is all that it does."""
    before, after = facts(carried), facts(result)
    if before.dtype not in INTEGERS or before.dtype != after.dtype or before.shape != after.shape:
        return None
    step = None if before.scalar is None or after.scalar is None else after.scalar - before.scalar
    return step if isinstance(step, int) else None


def _loop(facts: FactFinder, node: ir.Node) -> list[Fact]:
    parts = LoopNode(node)
    body, states = parts.body, parts.states()
    outer, carried = [state.initial for state in states], [state.inner for state in states]
    results = list(body.outputs[parts.next_index(0) :])
    mark = new_size()
    loop = facts.loops[node] = LoopFacts(new_size())
    if (trips := given_count(facts, node)) is not None:
        facts.counts_below[loop.iteration] = trips
    fixed = _bind_unchanged(facts, outer, carried, results)

    def run_body(assumed: list[Fact]) -> list[Fact]:
        # ORT passes these two with the rank that the body declares.
        number, going = ((1,) * min(len(value.shape or ()), 1) for value in body.inputs[:2])
        iteration = Fact(ir.DataType.INT64, number, symbolic=object_array(loop.iteration, number))
        return facts.add_graph(body, [iteration, constant_fact(np.ones(going, bool)), *assumed])[1:]

    initial = [facts(value) for value in outer]
    integers = [i for i, fact in enumerate(initial) if fact.dtype in INTEGERS and fact.size == 1]
    integers = [i for i in integers if i not in fixed]
    if integers and facts.depth <= _MAX_INDUCTION_DEPTH:
        # One step from integers about which nothing is known shows what it adds to each.
        shapes = [fact.shape if i in integers else None for i, fact in enumerate(initial)]
        run_body([fixed.get(i) or Fact(initial[i].dtype, shape) for i, shape in enumerate(shapes)])
        for i in integers:
            step, first = _increment(facts, carried[i], results[i]), initial[i]
            count = first.scalar + step * loop.iteration if step else None
            if step and is_worth_keeping(count, first.dtype):
                loop.counters[carried[i]] = first.scalar, step
                value = object_array(count, (1,) * (first.rank or 0))
                fixed[i] = Fact(first.dtype, first.shape, symbolic=value)
    finals = [_either(fact, fact, mark) for fact in _induct(facts, initial, fixed, run_body, mark)]
    steps: Int = new_size()
    with contextlib.suppress(Declined):
        steps = counted if is_size(counted := trip_count(facts, node)) else steps
    return finals + [_stacked(facts(value), steps, 0, mark) for value in results[len(outer) :]]


def _scan(facts: FactFinder, node: ir.Node) -> list[Fact]:
    body: ir.Graph = attribute(node, "body")
    mark = new_size()
    count = len(node.inputs) - attribute(node, "num_scan_inputs")
    states, sequences = operands(node)[:count], operands(node)[count:]
    steps: Int = new_size()
    parts = []
    input_axes = attribute(node, "scan_input_axes", [0] * len(sequences))
    for value, axis in zip(sequences, input_axes, strict=True):
        dtype, shape = facts(value).dtype, facts(value).shape
        if shape is not None:
            axis = args.positive_axis(axis, len(shape))
            steps = shape[axis] if value is sequences[0] else steps
            shape = shape[:axis] + shape[axis + 1 :]
        parts.append(Fact(dtype, shape))
    fixed = _bind_unchanged(facts, states, list(body.inputs), list(body.outputs))
    initial = [facts(value) for value in states]
    finals = _induct(
        facts, initial, fixed, lambda assumed: facts.add_graph(body, assumed + parts), mark
    )
    outputs = body.outputs[count:]
    axes = attribute(node, "scan_output_axes", [0] * len(outputs))
    stacked = [_stacked(facts(v), steps, axis, mark) for v, axis in zip(outputs, axes, strict=True)]
    return [_either(fact, fact, mark) for fact in finals] + stacked

"""Repeat a step that is not one program, by moving all its nodes into the body of a loop.

That is right but no faster. The loop is a Scan, unless the rank of an output is not certain: ORT's
Scan fails without it, and its Loop does not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.base.state_evidence import Port
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import all_graphs, all_nodes, op_of, values_in
from ort_recurrent.compiler.program.decoding import is_program
from ort_recurrent.compiler.repetition.by_ports import Repetition, declare_axis, named, outer_output

_FIRST_OPSET_WITH_SCAN = 9
_FIRST_OPSET_WITH_STATELESS_LOOP = 11

FreshName = Callable[[str | None], str]


def repeat_by_loop(model: ir.Model, repetition: Repetition, outputs: Mapping[str, Port]) -> None:
    """Move every node into a loop's body. The weights and the shared inputs stay outside.

    ``outputs`` is what is known of the step's outputs.
    """
    graph = model.graph
    _check_can_repeat(model)
    fresh_name = _fresh_names(graph)

    def inner_copy(value: ir.Value) -> ir.Value:
        return ir.Value(name=fresh_name(value.name), type=value.type, shape=value.shape)

    nodes, old_outputs = list(graph), list(graph.outputs)
    outer = {value.name: outer_output(value, repetition) for value in old_outputs}
    for value in old_outputs:
        # A loop holds its body to the declared sizes, which a model need not keep to. Nor need it
        # keep to a scalar's rank.
        shape = outputs[value.name or ""].shape
        value.shape = ir.Shape([None] * len(shape)) if shape else None
    has_ranks = all(value.shape is not None for value in old_outputs)
    has_ranks = has_ranks and not any(map(_may_lose_rank, all_nodes(graph)))
    # A loop takes its states first, and gives them first.
    given = [named(graph.inputs, name) for name in (*repetition.carried, *repetition.varying)]
    results = [named(old_outputs, name) for name in repetition.carried.values()]
    results += [value for value in old_outputs if value.name not in repetition.carried.values()]
    # An output that feeds two states is the model's output only once.
    loop_outputs = [
        outer.pop(value.name) if value.name in outer else inner_copy(value) for value in results
    ]
    graph.outputs[:] = [named(loop_outputs, value.name or "") for value in old_outputs]
    graph.remove(nodes)

    body_inputs = [inner_copy(value) for value in given]
    for value, inner in zip(given, body_inputs, strict=True):
        value.replace_all_uses_with(inner)
    copies = [ir.node("Identity", [value], outputs=[inner_copy(value)]) for value in results]
    for value in old_outputs:
        value.name = fresh_name(value.name)
    body_outputs = [copy.outputs[0] for copy in copies]
    body = ir.Graph(body_inputs, body_outputs, nodes=[*nodes, *copies], name="step")
    attributes: dict[str, Any] = {"body": body}
    name = fresh_name(repetition.axis_name)
    if has_ranks:
        attributes["num_scan_inputs"] = len(repetition.varying)
        graph.append(ir.node("Scan", given, attributes, outputs=loop_outputs, name=name))
    else:
        states, varying = given[: len(repetition.carried)], given[len(repetition.carried) :]
        count = _count_entries(graph, varying, fresh_name)
        if not states and model.opset_imports[""] < _FIRST_OPSET_WITH_STATELESS_LOOP:
            states = [count]
            loop_outputs.insert(0, _add_unused_state(body, fresh_name))
        _gather_in_body(body, varying, fresh_name)
        inputs = [count, None, *states]
        graph.append(ir.node("Loop", inputs, attributes, outputs=loop_outputs, name=name))
    declare_axis(model, repetition)


def _check_can_repeat(model: ir.Model) -> None:
    graph = model.graph
    if model.opset_imports.setdefault("", _FIRST_OPSET_WITH_SCAN) < _FIRST_OPSET_WITH_SCAN:
        raise ValueError(f"the model needs opset {_FIRST_OPSET_WITH_SCAN} or later to be repeated")
    given = {value.name for value in graph.inputs}
    for value in (*graph.inputs, *graph.outputs):
        if not isinstance(value.type, ir.TensorType):
            raise ValueError(f"{value.name!r} is not a tensor, so it cannot get another axis")
    for value in graph.outputs:
        if value.name in given or value.is_initializer():
            raise ValueError(f"output {value.name!r} is also an input or a weight")


def _fresh_names(graph: ir.Graph) -> FreshName:
    taken = {value.name for each in all_graphs(graph) for value in values_in(each)}

    def fresh_name(hint: str | None) -> str:
        name = f"{hint}/step"
        while name in taken:
            name += "'"
        taken.add(name)
        return name

    return fresh_name


def _may_lose_rank(node: ir.Node) -> bool:
    """Return whether the node is a loop whose stacked results may have rank 1 after no steps."""
    if op_of(node) == "Loop":
        return bool(LoopNode(node).scan_outputs())
    return is_program(node) and "concatenated_outputs" in node.attributes


def _count_entries(graph: ir.Graph, values: Sequence[ir.Value], fresh_name: FreshName) -> ir.Value:
    """Append nodes that give the longest first axis, so that reading a shorter one fails."""

    def add(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=fresh_name(op))
        graph.append(ir.node(op, inputs, attributes, outputs=[result]))
        return result

    zero = add("Constant", value=ir.tensor(np.array(0, np.int64)))
    longest, *others = (add("Gather", add("Shape", value), zero) for value in values)
    for length in others:
        longest = add("Where", add("Less", longest, length), length, longest)
    return longest


def _scalar(name: str, dtype: ir.DataType) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape([]))


def _add_unused_state(body: ir.Graph, fresh_name: FreshName) -> ir.Value:
    """Make the body carry an integer as its first state. Return a value for the loop's output."""
    inner, following, final = (_scalar(fresh_name("unused"), ir.DataType.INT64) for _ in range(3))
    body.inputs.insert(0, inner)
    body.append(ir.node("Identity", [inner], outputs=[following]))
    body.outputs.insert(0, following)
    return final


def _gather_in_body(body: ir.Graph, varying: Sequence[ir.Value], fresh_name: FreshName) -> None:
    """Turn a Scan's body into a Loop's, which takes its own entry of each varying input."""
    index = _scalar(fresh_name("index"), ir.DataType.INT64)
    goes_on, still_goes_on = (_scalar(fresh_name("goes_on"), ir.DataType.BOOL) for _ in range(2))
    inputs = list(body.inputs)
    states, entries = inputs[: -len(varying)], inputs[-len(varying) :]
    body.inputs[:] = [index, goes_on, *states]
    gathers = [
        ir.node("Gather", [whole, index], outputs=[entry])
        for whole, entry in zip(varying, entries, strict=True)
    ]
    body.insert_before(body[0], [ir.node("Identity", [goes_on], outputs=[still_goes_on]), *gathers])
    body.outputs.insert(0, still_goes_on)

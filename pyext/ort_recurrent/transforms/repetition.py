"""Making a model run many times in one call, once for each entry of a new first axis.

If the model is one program, only its ports change: each input that varies is sliced, each output is
concatenated, and each state gets a back edge. The planner then runs together whatever it can, so no
op needs a rule for batches. Any other model goes inside a Scan, which is right but no faster.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from ort_recurrent.base import timing_metadata
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.editing.editor import Editor
from ort_recurrent.editing.programs import add_program
from ort_recurrent.graph.nodes import Declined, all_graphs, op_of, operand, values_in
from ort_recurrent.graph.recurrent_node import is_recurrent
from ort_recurrent.ops.compiler import compile_nodes
from ort_recurrent.ops.table import MOVES
from ort_recurrent.program.builder import Builder
from ort_recurrent.program.decoding import decode, is_program
from ort_recurrent.program.encoding import encode, op_type
from ort_recurrent.program.instructions import TENSOR_TYPES, Register
from ort_recurrent.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    Output,
    Program,
    SlicedInput,
    StateOutput,
)

_FIRST_OPSET_WITH_SCAN = 9


@dataclass(frozen=True)
class Repetition:
    axis_name: str
    varying: Sequence[str]  # the inputs that get the axis
    carried: Mapping[str, str]  # for each state input, the output with its next value


def repeated_program(model: onnx.ModelProto, repetition: Repetition) -> onnx.ModelProto:
    """Return `repeat_by_ports` of a rewritten model."""
    step = ir.serde.deserialize_model(model)
    repeat_by_ports(step, repetition)
    return ir.serde.serialize_model(step)


def repeat_by_ports(model: ir.Model, repetition: Repetition) -> None:
    """Raises Declined, with the model still one step, unless it is one program that runs once."""
    graph = model.graph
    _compile_bare_cells(model)
    node = _only_program(graph)
    program = decode(node)
    if program.is_loop:
        raise Declined("the step is itself a loop")
    inputs = {value.name: value for value in graph.inputs}
    registers = _Registers(node, program)
    results = {value.name: registers.holding(value) for value in graph.outputs}

    for name in repetition.varying:
        program.sliced_inputs.append(SlicedInput(registers.holding(inputs[name]), axis=0))
    finals: dict[str | None, Register] = {}
    for name, output in repetition.carried.items():
        state = finals[output] = registers.holding(inputs[name])
        if state in program.keyed_inputs:
            raise Declined(f"the state {name!r} chooses a branch")
        dtype, following = inputs[name].dtype, results[output]
        if dtype is None or dtype != _named(graph.outputs, output).dtype:
            raise Declined(f"the state {name!r} changes its type")
        if not dtype == state.type == following.type:  # between single steps, it is rounded
            following = Builder(program).cast(following, dtype)
        program.back_edges.append(BackEdge(state, following))
    program.outputs = [_port_for(value, results, finals) for value in graph.outputs]

    outputs = [_outer_output(value, repetition) for value in graph.outputs]
    sources, attributes = encode(program)
    values = [source for source in sources if isinstance(source, ir.Value)]
    repeated = ir.node(
        op_type(program), values, attributes, domain=DOMAIN, outputs=outputs, name=node.name
    )
    graph.outputs[:] = outputs
    graph.remove([each for each in graph if op_of(each) != "Constant"])
    graph.append(repeated)
    _declare_axis(model, repetition)


def _compile_bare_cells(model: ir.Model) -> None:
    """A step that only moves values around its cells needs no program until it is repeated.

    Any other node would give other bits in a program than ORT gives in a single step.
    """
    nodes = [node for node in model.graph if op_of(node) != "Constant"]
    working = [node for node in nodes if op_of(node) not in MOVES]
    if not working or not all(node.domain == DOMAIN and is_recurrent(node) for node in working):
        return
    editor, results = Editor(model), list(model.graph.outputs)
    if any(value.producer() not in nodes for value in results):
        return
    program = compile_nodes(editor.facts, nodes, results, model.graph.inputs)
    new = add_program(editor, nodes[0], program, [editor.facts(value).shape for value in results])
    for old, value in zip(results, new.outputs, strict=True):
        editor.replace(old, value)
    editor.tidy()


def _declare_axis(model: ir.Model, repetition: Repetition) -> None:
    for name in repetition.varying:
        value = _named(model.graph.inputs, name)
        value.shape = _with_axis(value.shape, repetition)
    model.metadata_props.pop(timing_metadata.KEY, None)  # its axes are no longer those


def _named(values: Sequence[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)


def _only_program(graph: ir.Graph) -> ir.Node:
    nodes = [node for node in graph if op_of(node) not in ("Constant", "Identity")]
    if len(nodes) != 1 or not is_program(nodes[0]):
        counts = Counter(node.op_type for node in nodes).most_common(8)
        listed = ", ".join(f"{count} {op}" for op, count in counts) or "no nodes"
        raise Declined(f"the step is not one program, but {listed}; `inspect` says why")
    sources = {source for source in nodes[0].inputs if source is not None}
    if len(sources) < len(nodes[0].inputs) or any(
        op_of(v.producer()) == "Identity" for v in sources
    ):
        raise Declined("the step's program reads an input under two names")
    if any(value.is_graph_input() or value.is_initializer() for value in graph.outputs):
        raise Declined("an output of the step is one of its inputs or weights")
    return nodes[0]


class _Registers:
    """The register of each value around the program's node."""

    def __init__(self, node: ir.Node, program: Program) -> None:
        self._builder = Builder(program)
        self._known = {
            each.source: each for each in program.inputs() if isinstance(each.source, ir.Value)
        }
        for value, port in zip(node.outputs, program.outputs, strict=True):
            self._known[value] = port.register

    def holding(self, value: ir.Value) -> Register:
        dtype, name = value.dtype, value.name
        if not isinstance(value.type, ir.TensorType) or dtype not in TENSOR_TYPES:
            raise Declined(f"{name!r} is not a tensor of a type that programs take")
        while (node := value.producer()) is not None and op_of(node) == "Identity":
            value = operand(node)
        if value not in self._known:
            self._known[value] = self._builder.input(value, dtype, None)
        return self._known[value]


def _port_for(
    output: ir.Value,
    results: Mapping[str | None, Register],
    finals: Mapping[str | None, Register],
) -> Output:
    if output.name in finals:
        return StateOutput(finals[output.name], type=output.dtype)
    return ConcatenatedOutput(results[output.name], axis=0, type=output.dtype)


def _with_axis(shape: ir.Shape | None, repetition: Repetition) -> ir.Shape | None:
    return None if shape is None else ir.Shape([repetition.axis_name, *shape])


def _outer_output(value: ir.Value, repetition: Repetition) -> ir.Value:
    is_state = value.name in repetition.carried.values()
    shape = value.shape if is_state else _with_axis(value.shape, repetition)
    return ir.Value(name=value.name, type=value.type, shape=shape, doc_string=value.doc_string)


def repeat_by_scan(model: ir.Model, repetition: Repetition) -> None:
    """Move every node into the body of a Scan. The weights and the shared inputs stay outside."""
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

    taken = {value.name for each in all_graphs(graph) for value in values_in(each)}

    def inner_name(name: str | None) -> str:
        name = f"{name}/step"
        while name in taken:
            name += "'"
        taken.add(name)
        return name

    def inner_copy(value: ir.Value) -> ir.Value:
        return ir.Value(name=inner_name(value.name), type=value.type, shape=value.shape)

    nodes, old_outputs = list(graph), list(graph.outputs)
    outer = {value.name: _outer_output(value, repetition) for value in old_outputs}
    # Scan takes its states first, and gives them first.
    scanned = [_named(graph.inputs, name) for name in (*repetition.carried, *repetition.varying)]
    results = [_named(old_outputs, name) for name in repetition.carried.values()]
    results += [value for value in old_outputs if value.name not in repetition.carried.values()]
    # An output that feeds two states is the model's output only once.
    scan_outputs = [
        outer.pop(value.name) if value.name in outer else inner_copy(value) for value in results
    ]
    graph.outputs[:] = [_named(scan_outputs, value.name or "") for value in old_outputs]
    graph.remove(nodes)

    body_inputs = [inner_copy(value) for value in scanned]
    for value, inner in zip(scanned, body_inputs, strict=True):
        value.replace_all_uses_with(inner)
    copies = [ir.node("Identity", [value], outputs=[inner_copy(value)]) for value in results]
    for value in old_outputs:
        value.name = inner_name(value.name)
    body_outputs = [copy.outputs[0] for copy in copies]
    body = ir.Graph(body_inputs, body_outputs, nodes=[*nodes, *copies], name="step")
    attributes: dict[str, Any] = {"body": body, "num_scan_inputs": len(repetition.varying)}
    name = inner_name(repetition.axis_name)
    graph.append(ir.node("Scan", scanned, attributes, outputs=scan_outputs, name=name))
    _declare_axis(model, repetition)

"""Make a model run many times in one call, once for each entry of a new first axis.

If the model is one program, only its ports change: each input that varies is sliced, each output is
concatenated, and each state gets a back edge. The planner then runs together whatever it can, so no
op needs a rule for batches. Any other model goes inside a loop: see by_loop.py.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from ort_recurrent.base import timing_metadata
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.programs import add_program
from ort_recurrent.compiler.graph.nodes import Declined, op_of, operand
from ort_recurrent.compiler.graph.recurrent_node import is_recurrent
from ort_recurrent.compiler.ops.compiler import compile_nodes
from ort_recurrent.compiler.ops.table import MOVES
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.decoding import decode, is_program
from ort_recurrent.compiler.program.encoding import encode, op_type
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    Program,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import TENSOR_TYPES, Register


@dataclass(frozen=True)
class Repetition:
    axis_name: str
    varying: Sequence[str]  # the inputs that get the axis
    carried: Mapping[str, str]  # for each state input, the output with its next value


def repeated_program(model: onnx.ModelProto, repetition: Repetition) -> onnx.ModelProto:
    """Return a rewritten model, repeated as `repeat_by_ports` does it."""
    step = ir.serde.deserialize_model(model)
    repeat_by_ports(step, repetition)
    return ir.serde.serialize_model(step)


def repeat_by_ports(model: ir.Model, repetition: Repetition) -> None:
    """Repeat a model by changing the ports of its program.

    Raises Declined, with the model still one step, unless it is one program that runs once.
    """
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
        if dtype is None or dtype != named(graph.outputs, output).dtype:
            raise Declined(f"the state {name!r} changes its type")
        if not dtype == state.type == following.type:  # between single steps, it is rounded
            following = Builder(program).cast(following, dtype)
        program.back_edges.append(BackEdge(state, following))
    program.outputs = [
        StateOutput(finals[value.name], type=value.dtype)
        if value.name in finals
        else ConcatenatedOutput(results[value.name], axis=0, type=value.dtype)
        for value in graph.outputs
    ]

    outputs = [outer_output(value, repetition) for value in graph.outputs]
    sources, attributes = encode(program)
    values = [source for source in sources if isinstance(source, ir.Value)]
    repeated = ir.node(
        op_type(program), values, attributes, domain=DOMAIN, outputs=outputs, name=node.name
    )
    graph.outputs[:] = outputs
    graph.remove([each for each in graph if op_of(each) != "Constant"])
    graph.append(repeated)
    declare_axis(model, repetition)


def _compile_bare_cells(model: ir.Model) -> None:
    """Compile a step that has only cells and moves, since it needs a program to be repeated.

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


def declare_axis(model: ir.Model, repetition: Repetition) -> None:
    for name in repetition.varying:
        value = named(model.graph.inputs, name)
        value.shape = _with_axis(value.shape, repetition)
    for key in timing_metadata.KEY, timing_metadata.TIME_AXES_KEY:
        model.metadata_props.pop(key, None)  # its axes are no longer those


def named(values: Sequence[ir.Value], name: str) -> ir.Value:
    return next(value for value in values if value.name == name)


def _only_program(graph: ir.Graph) -> ir.Node:
    nodes = [node for node in graph if op_of(node) not in ("Constant", "Identity")]
    if len(nodes) != 1 or not is_program(nodes[0]):
        counts = Counter(node.op_type for node in nodes).most_common(8)
        listed = ", ".join(f"{count} {op}" for op, count in counts) or "no nodes"
        raise Declined(f"the step is not one program, but {listed}; `inspect` says why")
    sources = {source for source in nodes[0].inputs if source is not None}
    reads_a_copy = any(op_of(source.producer()) == "Identity" for source in sources)
    if reads_a_copy or len(sources) < len(nodes[0].inputs):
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


def _with_axis(shape: ir.Shape | None, repetition: Repetition) -> ir.Shape | None:
    return None if shape is None else ir.Shape([repetition.axis_name, *shape])


def outer_output(value: ir.Value, repetition: Repetition) -> ir.Value:
    is_state = value.name in repetition.carried.values()
    shape = value.shape if is_state else _with_axis(value.shape, repetition)
    return ir.Value(name=value.name, type=value.type, shape=shape, doc_string=value.doc_string)

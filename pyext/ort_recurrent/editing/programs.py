"""Putting a program into a graph, and taking one out to change it."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.fact import Fact, Shape
from ort_recurrent.program.decoding import decode
from ort_recurrent.program.encoding import encode, op_type
from ort_recurrent.program.ports import Program

_ORIGINS = "ort_recurrent.origins"


def add_program(
    editor: Editor, before: ir.Node, program: Program, shapes: Sequence[Shape | None]
) -> ir.Node:
    """Add the program's node, whose outputs have these shapes."""
    inputs, attributes = encode(program)
    node = editor.add_node(
        before, op_type(program), inputs, attributes, outputs=len(shapes), domain=DOMAIN
    )
    node.meta[_ORIGINS] = [instruction.origins for instruction in program.instructions]
    for value, output, shape in zip(node.outputs, program.outputs, shapes, strict=True):
        declare_result(editor, value, output.tensor_type, shape)
    return node


def declare_result(
    editor: Editor, value: ir.Value, dtype: ir.DataType, shape: Shape | None
) -> None:
    """The op has no shape function, so the model must say."""
    editor.facts.set(value, Fact(dtype, shape))
    value.type = ir.TensorType(dtype)
    if shape is not None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])


def read_program(editor: Editor, node: ir.Node) -> Program:
    """Return a node's program, with what the facts say of its inputs."""
    program = decode(node, lambda value: editor.facts(value).shape, editor.facts.constant)
    for instruction, origins in zip(program.instructions, origins_in(node), strict=False):
        instruction.origins = origins
    return program


def origins_in(node: ir.Node) -> list[tuple[str, ...]]:
    """Return the nodes that each instruction was compiled from, if this rewrite made the node."""
    origins: list[tuple[str, ...]] = node.meta.get(_ORIGINS, [])
    return origins


def reissue_program(editor: Editor, node: ir.Node, program: Program) -> ir.Node:
    """Replace a program's node by ``program``, whose first outputs are the node's."""
    new = add_program(editor, node, program, [None] * len(program.outputs))
    for old, value in zip(node.outputs, new.outputs, strict=False):
        value.shape = old.shape
        editor.facts.set(value, editor.facts(old))
        editor.replace(old, value)
    editor.succeed(new, node)
    return new

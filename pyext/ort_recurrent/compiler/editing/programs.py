"""Putting a program into a graph, and taking one out to change it."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.fact import Fact, Shape
from ort_recurrent.compiler.program.decoding import decode
from ort_recurrent.compiler.program.encoding import encode, op_type
from ort_recurrent.compiler.program.ports import Program

_PROGRAM = "ort_recurrent.program"


def add_program(
    editor: Editor, before: ir.Node, program: Program, shapes: Sequence[Shape | None]
) -> ir.Node:
    """Add a node that runs the program, with outputs of these shapes. It keeps the program."""
    inputs, attributes = encode(program)
    node = editor.add_node(
        before, op_type(program), inputs, attributes, outputs=len(shapes), domain=DOMAIN
    )
    node.meta[_PROGRAM] = program
    for value, output, shape in zip(node.outputs, program.outputs, shapes, strict=True):
        declare_result(editor, value, output.tensor_type, shape)
    return node


def declare_result(
    editor: Editor, value: ir.Value, dtype: ir.DataType, shape: Shape | None
) -> None:
    """Declare the type and shape of a program's result, which ORT cannot infer."""
    editor.facts.set(value, Fact(dtype, shape))
    value.type = ir.TensorType(dtype)
    if shape is not None:
        value.shape = ir.Shape([size if isinstance(size, int) else None for size in shape])


def program_of(editor: Editor, node: ir.Node) -> Program:
    """Return a node's program. Whoever changes it must then call `reissue_program`.

    Only a node that came with the model has to be decoded.
    """
    program: Program | None = node.meta.get(_PROGRAM)
    if program is None:
        return decode(node, lambda value: editor.facts(value).shape, editor.facts.constant)
    for register, value in zip(program.inputs(), node.inputs, strict=True):
        register.source = value  # a later pass may have replaced it
    return program


def reissue_program(editor: Editor, node: ir.Node, program: Program) -> ir.Node:
    """Replace a program's node by ``program``, whose first outputs are the node's."""
    node.meta.pop(_PROGRAM, None)  # it may be the one that has changed
    new = add_program(editor, node, program, [None] * len(program.outputs))
    for old, value in zip(node.outputs, new.outputs, strict=False):
        value.shape = old.shape
        editor.facts.set(value, editor.facts(old))
        editor.replace(old, value)
    editor.succeed(new, node)
    return new

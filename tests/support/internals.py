"""All that the checks of facts and of compiled ops need from inside the package."""

import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.editing.programs import add_program
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr
from ort_recurrent.compiler.ops.compiler import compile_nodes
from ort_recurrent.compiler.ops.table import RECORDS, has_lowering

__all__ = ["LOWERED_OPS", "AllPositive", "Expr", "analyse", "as_one_program"]

LOWERED_OPS = {name for name, record in RECORDS.items() if has_lowering(record)}


def analyse(proto):
    """Return the model as the passes see it, and the function from a value to its `Fact`."""
    model = normalize(proto)
    return model, Facts(model)


def as_one_program(proto, prepare=lambda editor: None):
    """Return the model with all of its nodes in one program, or raise Declined."""
    editor = Editor(normalize(proto))
    prepare(editor)
    facts, graph = editor.facts, editor.model.graph
    nodes, results = list(graph), list(graph.outputs)
    program = compile_nodes(facts, nodes, results, graph.inputs)
    node = add_program(editor, nodes[0], program, [facts(value).shape for value in results])
    for old, new in zip(results, node.outputs, strict=True):
        editor.replace(old, new)
    editor.tidy()
    editor.model.opset_imports[DOMAIN] = 1
    return ir.serde.serialize_model(editor.model)

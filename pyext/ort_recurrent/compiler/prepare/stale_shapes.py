"""Drop the declared sizes that are not proved from the values of a rewritten model.

ORT's optimiser trusts them. It would fold a Shape node of ours to a size that the exporter saw
once, and carry that size through our ops to places that it never reached before. The sizes of
the model's outputs that are proved are declared, since ORT cannot infer them through our ops.
"""

import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor
from ort_recurrent.compiler.graph.fact import Shape
from ort_recurrent.compiler.graph.loop_node import FIRST_STATE
from ort_recurrent.compiler.graph.nodes import all_nodes, op_of, subgraphs


def drop_stale_shapes(editor: Editor) -> None:
    graph = editor.model.graph
    proved = {value.name: editor.facts(value).shape for value in graph.outputs}
    _loosen_graph(editor, graph, keeps_outputs=True)
    for value in graph.outputs:
        if value.producer():
            value.shape = _with_proved_sizes(value.shape, proved[value.name])
    for node in list(all_nodes(graph)):
        for inner in subgraphs(node):
            # ORT sizes a loop's stacked results by what its body declares.
            _loosen_graph(editor, inner, keeps_outputs=op_of(node) != "If")
            for value in inner.inputs[FIRST_STATE if node.op_type == "Loop" else 0 :]:
                value.shape = _proved_part(value.shape, editor.facts(value).shape)


def _proved_part(declared: ir.Shape | None, proved: Shape | None) -> ir.Shape | None:
    if declared is None:
        return None
    if proved is None:
        return ir.Shape([None] * len(declared))  # a Scan cannot run without its ranks
    return ir.Shape([dim if isinstance(dim, int) else None for dim in proved])


def _with_proved_sizes(declared: ir.Shape | None, proved: Shape | None) -> ir.Shape | None:
    """Return the declared shape, with a number for each free dimension whose size is proved."""
    if declared is None or proved is None or len(declared) != len(proved):
        return declared
    shape: ir.Shape = declared.copy()
    for axis, size in enumerate(proved):
        if isinstance(size, int) and not isinstance(shape[axis], int):
            shape[axis] = size
    return shape


def _has_unproved_size(declared: ir.Shape | None, proved: Shape | None) -> bool:
    if declared is None:
        return False
    if proved is None:
        return any(isinstance(dim, int) for dim in declared)
    if len(declared) != len(proved):
        return True
    return any(isinstance(a, int) and a != b for a, b in zip(declared, proved, strict=True))


def _loosen_graph(editor: Editor, graph: ir.Graph, keeps_outputs: bool) -> None:
    for value in [value for node in graph for value in node.outputs]:
        proved = editor.facts(value).shape
        if keeps_outputs and value.is_graph_output():
            if not value.uses() or not _has_unproved_size(value.shape, proved):
                continue
            _return_a_copy(editor, graph, value)
        value.shape = _proved_part(value.shape, proved)


def _return_a_copy(editor: Editor, graph: ir.Graph, value: ir.Value) -> None:
    """Move an output's name and declaration to an Identity that no node reads."""
    name = value.name
    value.name = editor.fresh_name(f"{name}/undeclared")
    copy = ir.Value(name=name, type=value.type, shape=value.shape, doc_string=value.doc_string)
    copy.metadata_props.update(value.metadata_props)
    graph.append(
        ir.node("Identity", [value], outputs=[copy], name=editor.fresh_name(f"{name}/Identity"))
    )
    for index, output in enumerate(graph.outputs):
        if output is value:
            graph.outputs[index] = copy

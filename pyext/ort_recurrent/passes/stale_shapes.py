"""Drop declared shapes that are provably wrong: our ops' inference would now contradict them."""

from ort_recurrent.editor import Editor
from ort_recurrent.nodes import all_nodes


def drop_stale_shapes(editor: Editor) -> None:
    model_outputs = set(editor.model.graph.outputs)
    for value in (value for node in all_nodes(editor.model.graph) for value in node.outputs):
        declared, proved = value.shape, editor.facts(value).shape
        if declared is None or proved is None or value in model_outputs:
            continue
        pairs = zip(declared, proved, strict=False)
        if len(declared) != len(proved) or any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
        ):
            value.shape = None

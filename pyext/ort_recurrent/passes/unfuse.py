"""In loop bodies, spell out the ops that ORT fused before it saved the model."""

import onnx_ir as ir

from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import attributes_of, nodes_in_loops, op_of

_PLAIN_ACTIVATIONS = (
    "Elu",
    "HardSigmoid",
    "LeakyRelu",
    "Relu",
    "Sigmoid",
    "Softplus",
    "Softsign",
    "Tanh",
)


def unfuse(editor: Editor) -> None:
    for node in nodes_in_loops(editor.model.graph):
        if (result := _spelled_out(editor, node)) is not None:
            editor.replace(node.outputs[0], result)


def _spelled_out(editor: Editor, node: ir.Node) -> ir.Value | None:
    op, attributes = op_of(node), attributes_of(node)
    if op == "com.microsoft.FusedGemm" and attributes.get("activation") in _PLAIN_ACTIVATIONS:
        parameters = {
            k.removeprefix("activation_"): v
            for k, v in attributes.items()
            if k.startswith("activation_")
        }
        product = {k: v for k, v in attributes.items() if not k.startswith("activation")}
        return editor.add(
            node,
            attributes["activation"],
            editor.add(node, "Gemm", *node.inputs, **product),
            **parameters,
        )
    if op == "com.microsoft.QuickGelu" and attributes.get("alpha") == 1:
        return editor.add(node, "Mul", node.inputs[0], editor.add(node, "Sigmoid", node.inputs[0]))
    return None

"""The copy of a model that peers get: static shapes, folded constants and decided branches."""

import hashlib
import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
from onnx import numpy_helper

from runtimes import Feeds, intermediates, options
from shapes import GATES

LENGTHS = 4  # the position of `sequence_lens` among a recurrent node's inputs


def static_copy(model: onnx.ModelProto, feeds: Feeds, cache: Path) -> Path:
    """Return its file. Scalar inputs, such as a sample rate, become constants."""
    fixed = _with_fixed_inputs(model, feeds)
    sources = [fixed.SerializeToString(), ort.__version__.encode(), Path(__file__).read_bytes()]
    sources += [array.tobytes() for array in feeds.values()]
    key = hashlib.sha256(b"".join(sources)).hexdigest()
    path = cache / f"{key[:24]}.onnx"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            draft = Path(folder, "model.onnx")
            _take_branches(fixed, feeds)
            _drop_full_lengths(fixed, feeds)
            onnx.save(_folded(fixed, draft), draft)
            draft.replace(path)
    return path


def _with_fixed_inputs(original: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    del graph.input[:], graph.value_info[:]
    for name, array in feeds.items():
        if array.ndim == 0:
            graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    return model


def _take_branches(model: onnx.ModelProto, feeds: Feeds) -> None:
    """Replace each If by the branch that these inputs take. ORT's folding fails on nested ones."""
    graph = model.graph
    while branching := [i for i, node in enumerate(graph.node) if node.op_type == "If"]:
        nodes, position = list(graph.node), branching[0]
        node, before = nodes[position], onnx.ModelProto()
        before.CopyFrom(model)
        del before.graph.node[position:]
        (condition,) = intermediates(before, feeds, node.input)
        taken = onnx.helper.get_node_attr_value(node, "then_branch" if condition else "else_branch")
        renames = [
            onnx.helper.make_node("Identity", [inner.name], [outer])
            for inner, outer in zip(taken.output, node.output, strict=True)
        ]
        nodes[position : position + 1] = [*taken.node, *renames]
        graph.initializer.extend(taken.initializer)
        del graph.node[:]
        graph.node.extend(nodes)


def _drop_full_lengths(model: onnx.ModelProto, feeds: Feeds) -> None:
    """MNN refuses `sequence_lens`, which does nothing if every row has every step."""
    for node in model.graph.node:
        if node.op_type in GATES and any(node.input[LENGTHS : LENGTHS + 1]):
            x, lengths = intermediates(model, feeds, [node.input[0], node.input[LENGTHS]])
            if (lengths == len(x)).all():
                node.input[LENGTHS] = ""


def _folded(model: onnx.ModelProto, scratch: Path) -> onnx.ModelProto:
    settings = options(1)
    # The higher levels bring in ops that only ORT has.
    settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    settings.optimized_model_filepath = str(scratch)
    ort.InferenceSession(model.SerializeToString(), settings)
    model = onnx.load(scratch)
    used = {"", *(node.domain for node in model.graph.node)}
    opsets = [opset for opset in model.opset_import if opset.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(opsets)
    return model

"""Finding out what a caller has put in their SessionOptions, which ORT has no way to list."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from ort_recurrent.model_files import graphs_in, nodes_in

CPU = "CPUExecutionProvider"

_EXTENSIONS_DOMAIN = "ai.onnx.contrib"
# A probe must write no file and no log.
_QUIET = {"enable_profiling": False, "optimized_model_filepath": "", "log_severity_level": 4}


def _probe(graph: onnx.GraphProto, options: ort.SessionOptions) -> ort.InferenceSession:
    domains = [helper.make_opsetid("", 17), *(helper.make_opsetid(n.domain, 1) for n in graph.node)]
    model = helper.make_model(graph, opset_imports=domains, ir_version=8)
    changed = {k: getattr(options, k) for k, v in _QUIET.items() if getattr(options, k) != v}
    try:
        for name in changed:
            setattr(options, name, _QUIET[name])
        return ort.InferenceSession(model.SerializeToString(), options, [CPU])
    finally:
        for name, value in changed.items():
            setattr(options, name, value)


def _floats(names: list[str]) -> list[onnx.ValueInfoProto]:
    return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]


def overrides_initializers(model: onnx.ModelProto, options: ort.SessionOptions) -> bool:
    """Return whether the options replace any weights, which the pass would take for constants."""
    names = sorted(
        {tensor.name for graph in graphs_in(model.graph) for tensor in graph.initializer}
    )
    mark = np.array([np.pi], np.float32)
    marks = [onnx.numpy_helper.from_array(mark, name) for name in names]
    try:
        graph = helper.make_graph([], "probe", [], _floats(names), marks)
        values = _probe(graph, options).run(None, {}) if names else []
    except Exception:
        return True
    return not all(np.array_equal(value, mark) for value in values)


def _knows(op: str, options: ort.SessionOptions) -> bool:
    node = helper.make_node(op, ["x"], ["y"], domain=_EXTENSIONS_DOMAIN)
    try:
        _probe(helper.make_graph([node], "probe", _floats(["x"]), _floats(["y"])), options)
    except Exception as error:
        return "is not a registered function/op" not in str(error)
    return True


def register_extensions(model: onnx.ModelProto, options: ort.SessionOptions) -> None:
    """Register onnxruntime-extensions if the model needs it. Doing so twice would be an error."""
    op = next((node.op_type for node in nodes_in(model) if node.domain == _EXTENSIONS_DOMAIN), None)
    if op is None or _knows(op, options):
        return
    try:
        import onnxruntime_extensions
    except ImportError:
        raise ImportError(
            f"the model uses {op!r} of {_EXTENSIONS_DOMAIN}, which needs onnxruntime-extensions: "
            "pip install 'ort-recurrent[extensions]'"
        ) from None
    options.register_custom_ops_library(onnxruntime_extensions.get_library_path())

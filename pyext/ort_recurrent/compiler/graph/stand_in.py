"""A model with no nodes, which declares the ports and the metadata that a session reports."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx
from onnx import helper


def stand_in_for(ports: Iterable[Any], metadata: Any) -> bytes:
    """Return a model whose inputs are ORT's NodeArg ``ports``, with ORT's ModelMetadata."""
    values = {
        port.name: helper.make_value_info(port.name, _type_of(port.type, port.shape))
        for port in ports
    }
    inputs = list(values.values())
    graph = helper.make_graph([], metadata.graph_name, inputs, inputs)
    graph.doc_string = metadata.graph_description
    model = helper.make_model(
        graph,
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 17)],
        producer_name=metadata.producer_name,
        domain=metadata.domain,
        doc_string=metadata.description,
        model_version=metadata.version,
    )
    helper.set_model_props(model, metadata.custom_metadata_map)
    return bytes(model.SerializeToString())


def _type_of(text: str, shape: Sequence[int | str | None] | None) -> onnx.TypeProto:
    """Read a type as ORT writes it, such as "seq(map(int64,tensor(float)))"."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_type_of(inner, None))
    if kind == "optional":
        return helper.make_optional_type_proto(_type_of(inner, shape))
    if kind == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_element_type(key), _type_of(value, None))
    if kind == "sparse_tensor":
        return helper.make_sparse_tensor_type_proto(_element_type(inner), shape)
    if kind == "tensor":
        return helper.make_tensor_type_proto(_element_type(inner), shape)
    domain, _, name = inner.rpartition(",")
    return onnx.TypeProto(opaque_type=onnx.TypeProto.Opaque(domain=domain, name=name))


def _element_type(name: str) -> Any:
    return onnx.TensorProto.DataType.Value(name.upper())

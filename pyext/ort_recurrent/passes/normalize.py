"""Bring a model to the form that the other passes expect, without changing what it computes.

Functions are inlined, nodes sorted and sparse initializers made dense. Before IR version 4 every
initializer is listed as an input but is a constant, so it stops being listed.
"""

import copy
import logging
import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_recurrent.model_files import graphs_in
from ort_recurrent.nodes import Declined, all_graphs
from ort_recurrent.plain_text import escape_record

_MAX_DENSE_ELEMENTS = 1 << 28
_MAX_INLINED_NODES = 200_000

logging.getLogger(ir.serde.__name__).addFilter(escape_record)


def _densify(model: onnx.ModelProto) -> None:
    for graph in graphs_in(model.graph):
        for sparse in graph.sparse_initializer:
            if (
                math.prod(sparse.dims) > _MAX_DENSE_ELEMENTS
                or sparse.values.external_data
                or sparse.indices.external_data
            ):
                raise Declined(
                    f"the sparse initializer {sparse.values.name!r} is external or too large"
                )
            values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
            dense = np.zeros(sparse.dims, values.dtype)
            dense.flat[
                indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)
            ] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")


def _check_inlined_size(model: ir.Model) -> None:
    """Functions that each call the next twice would make a small file into a huge graph."""
    counts: dict[object, int] = {}

    def count(body: ir.Graph | ir.Function) -> int:
        if body not in counts:
            calls = [model.functions.get(node.op_identifier()) for node in body.all_nodes()]
            counts[body] = sum(1 if called is None else count(called) for called in calls)
        return counts[body]

    if count(model.graph) > _MAX_INLINED_NODES:
        raise Declined(f"its functions inline to more than {_MAX_INLINED_NODES} nodes")


def normalize(proto: onnx.ModelProto) -> ir.Model:
    # The IR writes through to the tensors that it was made from, and the caller's must not change.
    proto = copy.deepcopy(proto)
    _densify(proto)
    model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if model.functions:
        _check_inlined_size(model)
        InlinePass()(model)
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in all_graphs(model.graph):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    model.graph.sort()
    return model

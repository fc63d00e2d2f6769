"""Bring a model to the form that the other passes expect, without changing what it computes.

Functions are inlined, nodes sorted, sparse initializers made dense and shadowing names changed.
Before IR version 4 every initializer is listed as an input but is a constant, so it stops being
listed.
"""

import contextlib
import copy
import itertools
import logging
import math
import sys
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import escape_record
from ort_recurrent.compiler.editing.schemas import check_schemas
from ort_recurrent.compiler.graph.model_files import graphs_in
from ort_recurrent.compiler.graph.nodes import Declined, all_graphs, subgraphs, values_in

_MAX_DENSE_ELEMENTS = 1 << 28
_MAX_INLINED_NODES = 200_000

logging.getLogger(ir.serde.__name__).addFilter(escape_record)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    """Raise Declined for a library's errors, which may be of any type on a damaged model."""
    callers_own = sys.exception()
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        # onnx_ir can fail while it wraps an error, which then survives only as a context.
        link: BaseException | None = error
        while link is not None and link is not callers_own:
            reraise_interrupt(link)
            link = link.__context__
        raise Declined(f"it is damaged ({type(error).__name__}: {error})") from None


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
            with _reading():
                values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
                dense = np.zeros(sparse.dims, values.dtype)
                if indices.ndim != 1:
                    indices = np.ravel_multi_index(indices.T, dense.shape)
                dense.flat[indices] = values
            graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
        graph.ClearField("sparse_initializer")


def _check_inlined_size(model: ir.Model) -> None:
    """Decline a model whose functions would inline to a huge graph, as a small file can."""
    counts: dict[object, int] = {}

    def count(body: ir.Graph | ir.Function) -> int:
        if body not in counts:
            calls = [model.functions.get(node.op_identifier()) for node in body.all_nodes()]
            counts[body] = sum(1 if called is None else count(called) for called in calls)
        return counts[body]

    if count(model.graph) > _MAX_INLINED_NODES:
        raise Declined(f"its functions inline to more than {_MAX_INLINED_NODES} nodes")


def _rename_shadowing_values(main: ir.Graph) -> None:
    """Rename inner values that hide outer ones, since a pass may make a body read any of those."""
    taken = {value.name for graph in all_graphs(main) for value in values_in(graph)}
    serial = itertools.count(1)

    def visit(graph: ir.Graph, outer: list[set[str | None]]) -> None:
        for value in values_in(graph):
            if value.name and any(value.name in names for names in outer):
                candidates = (f"{value.name}_{number}" for number in serial)
                value.name = next(name for name in candidates if name not in taken)
        own = {value.name for value in values_in(graph)}
        for node in graph:
            for inner in subgraphs(node):
                visit(inner, [*outer, own])

    visit(main, [])


def normalize(proto: onnx.ModelProto) -> ir.Model:
    # The IR writes through to the tensors that it was made from, and the caller's must not change.
    proto = copy.deepcopy(proto)
    _densify(proto)
    with _reading():
        model = ir.serde.deserialize_model(proto)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports.setdefault("", model.opset_imports.pop("ai.onnx"))
    if model.functions:
        _check_inlined_size(model)
        with _reading():
            InlinePass()(model)
    if model.ir_version < 4:
        model.ir_version = 4
        for graph in all_graphs(model.graph):
            graph.inputs[:] = [value for value in graph.inputs if not value.is_initializer()]
    with _reading():
        model.graph.sort()
    _rename_shadowing_values(model.graph)
    check_schemas(model)
    return model

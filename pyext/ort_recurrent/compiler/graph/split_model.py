"""Hold a model for a session, copying its weights as little as possible."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import onnx
from google.protobuf.message import Message

from ort_recurrent.base.signatures import DOMAIN, REPLACED_OPS
from ort_recurrent.compiler.graph.held_weights import HeldWeights
from ort_recurrent.compiler.graph.model_files import (
    graphs_in,
    initializer_names,
    nodes_in,
    serialize,
)


@dataclass
class SplitModel:
    """A model, and its large weights apart from it."""

    proto: onnx.ModelProto
    weights: HeldWeights
    # Raises if weights that are mapped from files may have changed while they were read.
    check_sources: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, model: bytes | onnx.ModelProto) -> "SplitModel":
        """Split a model, leaving a ModelProto as it is. Raises ValueError if it is no model."""
        weights = HeldWeights()
        if isinstance(model, bytes):
            return cls(weights.parse(model), weights)
        proto = copy.deepcopy(model)
        weights.take_from_proto(proto)
        return cls(copy.deepcopy(proto), weights)  # a message keeps the memory of cleared fields

    def size(self) -> int:
        return self.weights.size_in(self.proto)

    def files(self) -> list[str]:
        return sorted(self.weights.files_of(self.proto))

    def initializer_names(self) -> list[str]:
        return sorted(initializer_names(self.proto))

    def take_from_files(self, files: Mapping[str, memoryview]) -> None:
        self.weights.take_from_files(self.proto, files)

    def has_own_ops(self) -> bool:
        return any(node.domain == DOMAIN for node in nodes_in(self.proto))

    def unknown_ops(self) -> set[tuple[str, str]]:
        """Return the domains and names of the ops that are not ONNX's, ours or its functions."""
        ops = {(node.domain, node.op_type) for node in nodes_in(self.proto)}
        ops -= {(function.domain, function.name) for function in self.proto.functions}
        ops = {("" if domain == "ai.onnx" else domain, op) for domain, op in ops}
        return {
            (domain, op) for domain, op in ops if domain != DOMAIN and not onnx.defs.has(op, domain)
        }

    def free_dimensions(self) -> list[list[str]]:
        """Return the name and the denotation of each dimension that options could override."""
        dims = (dim for value in self.proto.graph.input for dim in value.type.tensor_type.shape.dim)
        free = {(dim.dim_param, dim.denotation) for dim in dims if not dim.HasField("dim_value")}
        return sorted(map(list, free - {("", "")}))

    def has_constant_branches(self) -> bool:
        """Return whether an If that no input decides has another If inside it."""
        varying = {value.name for value in self.proto.graph.input}
        for node in self.proto.graph.node:
            if not varying.isdisjoint(node.input):
                varying.update(node.output)
            elif node.op_type == "If":
                graphs = (graph for branch in node.attribute for graph in graphs_in(branch.g))
                if any(inner.op_type == "If" for graph in graphs for inner in graph.node):
                    return True
        return False

    def is_utf8(self) -> bool:
        """Return whether all its text is UTF-8. ORT takes any bytes, but the pass does not."""
        return _is_utf8(self.proto)

    def library_ops(self) -> list[str]:
        """Return the ops in it for which our library has kernels."""
        nodes = nodes_in(self.proto)
        return sorted({n.op_type for n in nodes if n.domain == DOMAIN or n.op_type in REPLACED_OPS})

    def is_one_node(self) -> bool:
        """Return whether the model is one node of ours, apart from constants and copies."""
        idle = {("Constant", ""), ("Identity", "")}
        nodes = [node for node in self.proto.graph.node if (node.op_type, node.domain) not in idle]
        return [node.domain for node in nodes] == [DOMAIN]

    def joined(self) -> onnx.ModelProto:
        return self.weights.joined(self.proto)

    def serialized(self) -> bytes | None:
        """Return the model with its weights, or None if it is past protobuf's limit of 2 GB."""
        is_too_large = self.size() > onnx.checker.MAXIMUM_PROTOBUF
        data = None if is_too_large else serialize(self.joined())
        self.check_sources()
        return data

    def write(self, file: BinaryIO, location: str) -> bytes:
        graph = self.weights.write(self.proto, file, location)
        self.check_sources()
        return graph


def _is_utf8(message: Message) -> bool:
    for field, content in message.ListFields():
        if field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
            for item in [content] if isinstance(content, Message | str | bytes) else content:
                # Protobuf gives a string that it cannot decode as bytes.
                if isinstance(item, bytes) or (isinstance(item, Message) and not _is_utf8(item)):
                    return False
    return True

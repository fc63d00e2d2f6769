"""Rewriting a model for a session, with as few copies of its weights as can be."""

import copy
import gc
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import BinaryIO

import onnx

from ort_recurrent.base.precision import WeightType
from ort_recurrent.base.signatures import DOMAIN, GATE_COUNT
from ort_recurrent.graph.held_weights import HeldWeights
from ort_recurrent.graph.model_files import initializer_names, nodes_in, serialize
from ort_recurrent.transforms.rewriter import outcome_of

_WORTH_COLLECTING = 16 << 20


@dataclass
class SplitModel:
    """A model, and its large weights apart from it."""

    proto: onnx.ModelProto
    weights: HeldWeights
    # Raises if weights that are mapped from files may have changed while they were read.
    check_sources: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, model: bytes | onnx.ModelProto) -> "SplitModel":
        """Raises ValueError if it is no model. A ModelProto stays as it is."""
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

    def has_other_ops(self) -> bool:
        """Return whether it may need a library of ops besides ours."""
        ops = {(node.op_type, node.domain) for node in nodes_in(self.proto)}
        return any(domain != DOMAIN and not onnx.defs.has(op, domain) for op, domain in ops)

    def library_ops(self) -> list[str]:
        """Return the ops in it for which our library has kernels."""
        nodes = nodes_in(self.proto)
        return sorted({n.op_type for n in nodes if n.domain == DOMAIN or n.op_type in GATE_COUNT})

    def is_one_node(self) -> bool:
        """Return whether running it is running one node of ours."""
        idle = {("Constant", ""), ("Identity", "")}
        nodes = [node for node in self.proto.graph.node if (node.op_type, node.domain) not in idle]
        return [node.domain for node in nodes] == [DOMAIN]

    def joined(self) -> onnx.ModelProto:
        return self.weights.joined(self.proto)

    def serialized(self) -> bytes | None:
        """Return None if the model is past protobuf's limit of 2 GB."""
        is_too_large = self.size() > onnx.checker.MAXIMUM_PROTOBUF
        data = None if is_too_large else serialize(self.joined())
        self.check_sources()
        return data

    def write(self, file: BinaryIO, location: str) -> bytes:
        graph = self.weights.write(self.proto, file, location)
        self.check_sources()
        return graph


@dataclass
class Unchanged:
    reason: str
    is_bug: bool


def rewrite_for_session(
    model: SplitModel, weights: WeightType | None, keep_float: Collection[str]
) -> SplitModel | Unchanged:
    outcome = outcome_of(model.proto, weights, keep_float, model.weights)
    if model.size() > _WORTH_COLLECTING:
        gc.collect()  # the pass's graph has cycles, and would keep the weights alive
    if outcome.model is not None:
        return SplitModel(outcome.model, model.weights)
    return Unchanged(outcome.reason, outcome.is_bug)

"""Large weights, held apart from their model so that nothing copies them.

Protobuf copies all that it parses or serialises, and the pass starts from a copy of its model. So
a large tensor is marked as external, with a location that only its `HeldWeights` knows, while its
bytes stay where they were: in the bytes of the model's file, a mapping, or an array of the pass.
"""

import math
import uuid
from collections.abc import Callable, Mapping
from typing import BinaryIO

import numpy as np
import onnx
import onnx_ir as ir
from onnx.external_data_helper import ExternalDataInfo

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.wire import field, fields_in
from ort_recurrent.compiler.graph.model_files import (
    external_data,
    external_locations,
    external_tensors,
    graphs_in,
    parse_model,
    set_data,
)

# Smaller tensors stay in the model: ORT reads shapes and axes only from there.
_LARGE = 4096
_ALIGNMENT = 64
# The fields that lead from a model to its tensors, by their numbers in onnx.proto.
_LEADS_TO = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14
# ORT may read a long list of int64 as sizes. Strings have no raw data.
_HELD_TYPES = set(ir.DataType) - {ir.DataType.UNDEFINED, ir.DataType.STRING, ir.DataType.INT64}


def _is_worth_holding(tensor: onnx.TensorProto, data: bytes | memoryview) -> bool:
    if tensor.data_type not in _HELD_TYPES or min(tensor.dims, default=0) < 0:
        return False
    bits = math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth
    return _LARGE <= len(data) == (bits + 7) // 8


def _view_of(tensor: ir.ExternalTensor, data: memoryview) -> ir.TensorProtocol:
    dims = tensor.shape.numpy()
    if tensor.dtype.bitwidth % 8 == 0:
        values = np.frombuffer(data, tensor.dtype.numpy()).reshape(dims)
        return ir.Tensor(values, tensor.dtype, name=tensor.name)

    def unpack() -> ir.TensorProtocol:
        proto = onnx.TensorProto(data_type=tensor.dtype.value, dims=dims, raw_data=bytes(data))
        return ir.serde.TensorProtoTensor(proto)

    return ir.LazyTensor(unpack, tensor.dtype, tensor.shape, cache=True, name=tensor.name)


def _bytes_of(tensor: ir.TensorProtocol) -> memoryview:
    if tensor.dtype.bitwidth % 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def _replace_tensors(
    model: ir.Model, replace: Callable[[ir.TensorProtocol], ir.TensorProtocol]
) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = replace(value.const_value)
        for node in graph:
            for name, given in list(node.attributes.items()):
                if given.type == ir.AttributeType.TENSOR and given.value is not None:
                    node.attributes[name] = ir.AttrTensor(name, replace(given.value))


class HeldWeights:
    def __init__(self) -> None:
        self._location = uuid.uuid4().hex
        self._data: list[memoryview] = []  # a tensor's offset is its index here
        self._lent: dict[ir.TensorProtocol, memoryview] = {}

    def parse(self, data: bytes) -> onnx.ModelProto:
        """Return the model without its large weights. Raises ValueError if it is none."""
        try:
            model = parse_model(self._without_weights(memoryview(data), "model"))
        except (ValueError, RecursionError) as error:
            reraise_interrupt(error)
            raise ValueError("it is not an ONNX model, or is truncated") from None
        for tensor, held in self._tensors_of(model):
            if not _is_worth_holding(tensor, held):
                set_data(tensor, held)
        return model

    def take_from_proto(self, model: onnx.ModelProto) -> None:
        """Take the large initializers out of a model, which may be too large to serialise."""
        for graph in graphs_in(model.graph):
            for tensor in graph.initializer:
                data = tensor.raw_data
                if _is_worth_holding(tensor, data):
                    tensor.ClearField("raw_data")
                    tensor.data_location = onnx.TensorProto.EXTERNAL
                    _refer(tensor, self._location, self._hold(data), len(data))

    def files_of(self, model: onnx.ModelProto) -> set[str]:
        """Return the files, as the model names them, that hold weights which are not yet read."""
        return external_locations(model) - {self._location}

    def take_from_files(self, model: onnx.ModelProto, files: Mapping[str, memoryview]) -> None:
        """Make the model independent of these files of external data, given by their locations."""
        sparse = {id(part): part for part in external_tensors(model, only_sparse=True)}
        for tensor, data in external_data(model, files.get):
            if id(tensor) not in sparse and _is_worth_holding(tensor, data):
                _refer(tensor, self._location, self._hold(data), len(data))
            else:
                set_data(tensor, data)

    def lend_to(self, model: ir.Model) -> None:
        """Give the pass's model its weights, as views."""

        def lend(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            if not isinstance(tensor, ir.ExternalTensor) or tensor.location != self._location:
                return tensor
            data = self._data[tensor.offset or 0]
            self._lent[view := _view_of(tensor, data)] = data
            return view

        _replace_tensors(model, lend)

    def take_from(self, model: ir.Model) -> None:
        """Take the large weights out of the pass's model, before it is serialised."""

        def take(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
            data = self._lent.get(tensor)
            if data is None:
                is_read = not isinstance(tensor, ir.ExternalTensor)
                if not is_read or tensor.dtype not in _HELD_TYPES or tensor.nbytes < _LARGE:
                    return tensor
                try:
                    data = _bytes_of(tensor)
                except ValueError as error:  # its data do not fit its shape, which ORT will say
                    reraise_interrupt(error)
                    return tensor
            return ir.ExternalTensor(
                self._location,
                self._hold(data),
                len(data),
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=tensor.name or "",
            )

        _replace_tensors(model, take)

    def size_in(self, model: onnx.ModelProto) -> int:
        """Return how many bytes the model takes with its weights."""
        return int(model.ByteSize()) + sum(len(data) for _, data in self._tensors_of(model))

    def joined(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """Return a copy of the model with its weights in it."""
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        for tensor, data in self._tensors_of(copy):
            set_data(tensor, data)
        return copy

    def write(self, model: onnx.ModelProto, file: BinaryIO, location: str) -> bytes:
        """Write the weights to a new file, and return a model that finds them at ``location``."""
        copy = onnx.ModelProto()
        copy.CopyFrom(model)
        for tensor, data in self._tensors_of(copy):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            _refer(tensor, location, file.tell(), len(data))
            file.write(data)
        return bytes(copy.SerializeToString())

    def _hold(self, data: bytes | memoryview) -> int:
        self._data.append(memoryview(data))
        return len(self._data) - 1

    def _tensors_of(self, model: onnx.ModelProto) -> list[tuple[onnx.TensorProto, memoryview]]:
        places = ((tensor, ExternalDataInfo(tensor)) for tensor in external_tensors(model))
        return [
            (tensor, self._data[place.offset or 0])
            for tensor, place in places
            if place.location == self._location
        ]

    def _without_weights(self, message: memoryview, kind: str) -> bytes:
        if kind == "tensor":
            return self._without_raw_data(message)
        parts = bytearray()
        seen = set()
        for number, whole, content in fields_in(message):
            inner = _LEADS_TO[kind].get(number)
            if kind == "attribute" and inner and number in seen:
                return bytes(message)  # protobuf merges the two, so neither stands alone
            seen.add(number)
            if inner and content is not None and len(content) >= _LARGE:
                parts += field(number, self._without_weights(content, inner))
            else:
                parts += whole
        return bytes(parts)

    def _without_raw_data(self, tensor: memoryview) -> bytes:
        parts, data = bytearray(), None
        for number, whole, content in fields_in(tensor):
            if number == _EXTERNAL_DATA:
                return bytes(tensor)
            if number == _RAW_DATA and content is not None:
                data = content
            else:
                parts += whole
        if data is not None:
            for key, value in (("location", self._location), ("offset", str(self._hold(data)))):
                parts += field(_EXTERNAL_DATA, field(1, key) + field(2, value))
            parts += field(_DATA_LOCATION, onnx.TensorProto.EXTERNAL)
        return bytes(parts)


def _refer(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))

"""The small models with which we ask ORT a question.

They are written field by field, with the numbers of onnx.proto, since these questions come up on
every start and `onnx` is slow to import.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from ort_recurrent.base.wire import field

_OPSET = 17
_FLOAT, _UINT8, _EXTERNAL = 1, 2, 1


def model_of_input(opset: int = _OPSET) -> bytes:
    """Return a model that gives out its input."""
    return _model(_passed_through(_value("x", _FLOAT)), {"": opset})


def model_of_node(domain: str, op: str) -> bytes:
    """Return a model that ORT can read only if it knows the op."""
    node = field(1, "x") + field(2, "y") + field(4, op) + field(7, domain)
    return _model(field(1, node) + _passed_through(_value("x", _FLOAT)), {domain: 1, "": _OPSET})


def model_of_dimensions(dimensions: Iterable[Sequence[str]]) -> bytes:
    """Return a model whose input has these free dimensions, each a name and a denotation."""
    dims = (field(1, field(2, name) + field(3, denotation)) for name, denotation in dimensions)
    return _model(_passed_through(_value("x", _FLOAT, field(2, b"".join(dims)))), {"": _OPSET})


def model_of_weights(names: Collection[str], value: bytes) -> bytes:
    """Return a model that gives out weights of these names, each the one float32 ``value``."""
    return _model(b"".join(_weight(name, _FLOAT, field(9, value)) for name in names), {"": _OPSET})


def model_of_file(location: str) -> bytes:
    """Return a model that gives out the first byte of a file of external data."""
    entries = {"location": location, "length": "1"}
    place = b"".join(field(13, field(1, key) + field(2, value)) for key, value in entries.items())
    return _model(_weight("byte", _UINT8, place + field(14, _EXTERNAL)), {"": _OPSET})


def _value(name: str, data_type: int, shape: bytes = b"") -> bytes:
    tensor_type = field(1, field(1, data_type) + shape)
    return field(1, name) + field(2, tensor_type)


def _passed_through(value: bytes) -> bytes:
    return field(11, value) + field(12, value)


def _weight(name: str, data_type: int, data: bytes) -> bytes:
    tensor = field(1, 1) + field(2, data_type) + field(8, name) + data
    return field(5, tensor) + field(12, _value(name, data_type))


def _model(graph: bytes, opsets: Mapping[str, int]) -> bytes:
    imports = (field(8, field(1, domain) + field(2, opset)) for domain, opset in opsets.items())
    ir_version = field(1, 8)
    return ir_version + field(7, field(2, "probe") + graph) + b"".join(imports)

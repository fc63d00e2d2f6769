"""Reading models, and writing them whole or not at all."""

import copy
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto


def load_model(model: ModelLike) -> onnx.ModelProto:
    """Return the model, with its external data if it is a file. A ModelProto is not copied."""
    if isinstance(model, onnx.ModelProto):
        return model
    name = "the model" if isinstance(model, bytes) else repr(os.fspath(model))
    try:
        loaded = (
            onnx.load_from_string(model)
            if isinstance(model, bytes)
            else onnx.load(model, "protobuf")
        )
    except DecodeError:
        raise ValueError(f"{name} is not an ONNX model, or is truncated") from None
    except onnx.checker.ValidationError as error:
        raise ValueError(f"the external data of {name} cannot be read: {error}") from None
    if not loaded.graph.output or not loaded.opset_import:
        raise ValueError(f"{name} is not an ONNX model, or is truncated")
    return loaded


def external_files(path: Path) -> set[Path]:
    """Return the files that hold a model's weights beside it."""
    model = onnx.load(path, "protobuf", load_external_data=False)
    tensors = (tensor for graph in graphs_in(model.graph) for tensor in graph.initializer)
    return {path.parent / e.value for t in tensors for e in t.external_data if e.key == "location"}


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Yield the nodes of every graph and function."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in nodes:
            yield node
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    yield from (inner for graph in graphs_in(attribute.g) for inner in graph.node)


def serialize(model: onnx.ModelProto) -> bytes | None:
    """Return the model's bytes, or None if it is past protobuf's limit of 2 GB."""
    try:
        data: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return data if len(data) <= onnx.checker.MAXIMUM_PROTOBUF else None


def save_with_external_data(model: onnx.ModelProto, path: Path, location: str) -> None:
    """Write the weights to the file ``location``, beside ``path``."""
    # Saving takes the weights out of the model that it is given.
    onnx.save(copy.deepcopy(model), path, "protobuf", save_as_external_data=True, location=location)


def save_atomically(model: onnx.ModelProto, path: Path) -> list[Path]:
    """Write the model so that a failure leaves the old file whole; return the files written.

    Weights past 2 GB go to a file with a new name, since the old model may still need its own.
    """
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        staged = Path(folder, path.name)
        names = [path.name]
        if (data := serialize(model)) is not None:
            staged.write_bytes(data)
        else:
            names.insert(0, f"{path.name}.{uuid.uuid4().hex[:8]}.data")
            save_with_external_data(model, staged, names[0])
        for name in names:
            with Path(folder, name).open("rb+") as file:
                os.fsync(file.fileno())
        return [Path(folder, name).replace(path.with_name(name)) for name in names]

"""Reading models, and writing them whole or not at all."""

import copy
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto


def load_model(model: ModelLike, data_folder: str | None = None) -> onnx.ModelProto:
    """Return the model, with its external data if it is a file or that lies in ``data_folder``.

    A ModelProto is not copied, and stays as it is.
    """
    if isinstance(model, onnx.ModelProto):
        return model
    name = "the model" if isinstance(model, bytes) else repr(os.fspath(model))
    try:
        loaded = (
            onnx.load_from_string(model)
            if isinstance(model, bytes)
            else onnx.load(model, "protobuf", load_external_data=False)
        )
    except DecodeError:
        raise ValueError(f"{name} is not an ONNX model, or is truncated") from None
    if not loaded.graph.output or not loaded.opset_import:
        raise ValueError(f"{name} is not an ONNX model, or is truncated")
    if isinstance(model, bytes):
        folders = [Path(data_folder)] if data_folder else []
    else:
        # As in ORT, a model that is a link may have its data beside its target: hubs cache so.
        folders = [Path(model).parent, Path(model).resolve().parent]
    try:
        for tensor in _external_tensors(loaded) if folders else ():
            _read_external_data(tensor, folders)
    except (OSError, ValueError) as error:
        raise ValueError(f"the external data of {name} cannot be read: {error}") from None
    return loaded


def _external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    attributes = [attribute for node in nodes_in(model) for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    tensors = (
        *(tensor for graph in graphs for tensor in graph.initializer),
        *(attribute.t for attribute in attributes),
        *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
    )
    return list(filter(uses_external_data, tensors))


def _read_external_data(tensor: onnx.TensorProto, folders: Sequence[Path]) -> None:
    """ONNX's own loader refuses every link, where ORT asks only that it ends in the folder."""
    info = ExternalDataInfo(tensor)
    file = Path(os.path.realpath(folders[0] / info.location, strict=True))
    if not file.is_file() or not any(file.is_relative_to(each.resolve()) for each in folders):
        raise ValueError(f"{info.location!r} is not a file in the model's folder")
    start, length = info.offset or 0, info.length or ir.serde.TensorProtoTensor(tensor).nbytes
    if not 0 <= start <= start + length <= file.stat().st_size:
        raise ValueError(f"{info.location!r} is too short to hold {tensor.name!r}")
    with file.open("rb") as data:
        data.seek(start)
        tensor.raw_data = data.read(length)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def external_files(path: Path) -> set[Path]:
    """Return the files that hold a model's weights beside it."""
    tensors = _external_tensors(onnx.load(path, "protobuf", load_external_data=False))
    return {path.parent / ExternalDataInfo(tensor).location for tensor in tensors}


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
    path = path.resolve()  # a link stays a link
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
            if path.exists():
                shutil.copymode(path, Path(folder, name))
        return [Path(folder, name).replace(path.with_name(name)) for name in names]

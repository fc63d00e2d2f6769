"""Reading models, and writing them whole or not at all."""

import copy
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError, EncodeError
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from ort_recurrent.base.files import data_folders, find_data_file
from ort_recurrent.base.interrupts import reraise_interrupt

ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto


def load_model(model: ModelLike, data_folder: str | None = None) -> onnx.ModelProto:
    """Return the model, with its external data if it is a file or that lies in ``data_folder``.

    A ModelProto is not copied, and stays as it is.
    """
    loaded = parse_model(model)
    load_external_data(loaded, model, data_folder)
    return loaded


def _name_of(model: str | os.PathLike[str] | bytes) -> str:
    return "the model" if isinstance(model, bytes) else repr(os.fspath(model))


def parse_model(model: ModelLike) -> onnx.ModelProto:
    """Return the model without its external data."""
    if isinstance(model, onnx.ModelProto):
        return model
    problem = f"{_name_of(model)} is not an ONNX model, or is truncated"
    try:
        if isinstance(model, bytes):
            parsed = onnx.load_from_string(model)
        else:
            parsed = onnx.load(model, "protobuf", load_external_data=False)
    except DecodeError as error:
        reraise_interrupt(error)
        raise ValueError(problem) from None
    if not parsed.graph.output or not parsed.opset_import:
        raise ValueError(problem)
    return parsed


def load_external_data(parsed: onnx.ModelProto, source: ModelLike, data_folder: str | None) -> None:
    """Read the external data into a model that `parse_model` made from ``source``."""
    if isinstance(source, onnx.ModelProto):
        return
    folders = data_folders(source, data_folder)
    if not folders:
        return
    try:
        found = external_data(parsed, lambda name: _DataFile(find_data_file(name, folders)))
        for tensor, data in found:
            set_data(tensor, data)
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        name = _name_of(source)
        raise ValueError(f"the external data of {name} cannot be read: {error}") from None


def initializer_names(model: onnx.ModelProto) -> set[str]:
    names: set[str] = set()
    for graph in graphs_in(model.graph):
        names.update(tensor.name for tensor in graph.initializer)
        names.update(tensor.values.name for tensor in graph.sparse_initializer)
    return names


def external_tensors(
    model: onnx.ModelProto, *, only_sparse: bool = False
) -> list[onnx.TensorProto]:
    attributes = [attribute for node in nodes_in(model) for attribute in node.attribute]
    graphs = [model.graph, *(attribute.g for attribute in attributes)]
    sparse = [tensor for graph in graphs for tensor in graph.sparse_initializer]
    tensors = [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    if not only_sparse:
        tensors += [tensor for graph in graphs for tensor in graph.initializer]
        tensors += [attribute.t for attribute in attributes]
    return list(filter(uses_external_data, tensors))


class _DataFile:
    """A file on disk that can be sliced as a mapping of it can, and reads only that part."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __len__(self) -> int:
        return self.path.stat().st_size

    def __getitem__(self, part: slice) -> bytes:
        with self.path.open("rb") as file:
            file.seek(part.start)
            return file.read(part.stop - part.start)


def external_data(
    model: onnx.ModelProto, file_at: Callable[[str], memoryview | _DataFile | None]
) -> Iterator[tuple[onnx.TensorProto, bytes | memoryview]]:
    """Yield each external tensor with its bytes, if ``file_at`` has a file for its location."""
    for tensor in external_tensors(model):
        info = ExternalDataInfo(tensor)
        if (file := file_at(info.location)) is None:
            continue
        start, length = info.offset or 0, info.length or ir.serde.TensorProtoTensor(tensor).nbytes
        if not 0 <= start <= start + length <= len(file):
            raise ValueError(f"{info.location!r} is too short to hold {tensor.name!r}")
        yield tensor, file[start : start + length]


def external_locations(model: onnx.ModelProto) -> set[str]:
    """Return the files, as the model names them, that hold weights which are not yet read."""
    return {ExternalDataInfo(tensor).location for tensor in external_tensors(model)}


def set_data(tensor: onnx.TensorProto, data: bytes | memoryview) -> None:
    tensor.raw_data = bytes(data)
    tensor.ClearField("data_location")
    tensor.ClearField("external_data")


def external_files(path: Path) -> set[Path]:
    """Return the files that hold a model's weights beside it."""
    return {path.parent / location for location in external_locations(parse_model(path))}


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
    except (EncodeError, ValueError) as error:
        reraise_interrupt(error)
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

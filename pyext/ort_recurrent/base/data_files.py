"""Finding the files in which a model keeps its weights."""

import os
from collections.abc import Sequence
from pathlib import Path


def data_folders(source: str | os.PathLike[str] | bytes, data_folder: str | None) -> list[Path]:
    """Return where a model's external data may lie. It is looked for in the first."""
    if data_folder:
        return [Path(data_folder)]
    if isinstance(source, bytes):
        return []
    # As in ORT, a model that is a link may have its data beside its target: hubs cache so.
    return [Path(source).parent, Path(source).resolve().parent]


def find_data_file(location: str, folders: Sequence[Path]) -> Path:
    """ONNX's own loader refuses every link, where ORT asks only that it ends in the folder."""
    file = Path(os.path.realpath(folders[0] / location, strict=True))
    if not file.is_file() or not any(file.is_relative_to(each.resolve()) for each in folders):
        raise ValueError(f"{location!r} is not a file in the model's folder")
    return file

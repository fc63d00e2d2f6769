"""Finding the files in which a model keeps its weights."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

from ort_recurrent.base.interrupts import ignoring


def data_folders(source: str | os.PathLike[str] | bytes, data_folder: str | None) -> list[Path]:
    """Return where a model's external data may lie. It is looked for in the first."""
    if data_folder:
        return [Path(data_folder)]
    if isinstance(source, bytes):
        return []
    # As in ORT, a model that is a link may have its data beside its target: hubs cache so.
    return [Path(source).parent, _real_path(Path(source)).parent]


def find_data_file(location: str, folders: Sequence[Path]) -> Path:
    """Return a file of external data. As in ORT, a link is followed if it ends in a folder."""
    file = Path(os.path.realpath(folders[0] / location, strict=True))
    is_inside = any(_real_path(each) in file.parents for each in folders)
    if not is_inside or not stat.S_ISREG(file.stat().st_mode):
        raise ValueError(f"{location!r} is not a file in the model's folder")
    return file


def _real_path(path: Path) -> Path:
    """Follow links, if the path exists. `Path.resolve` would swallow a signal handler's OSError."""
    with ignoring(OSError):
        return Path(os.path.realpath(path, strict=True))
    return path.absolute()

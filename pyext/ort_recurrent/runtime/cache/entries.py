"""Entries of the cache, on disk or in memory: each is a record, and perhaps a model."""

from __future__ import annotations

import json
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple, TypeVar

from ort_recurrent.base.files import mapped, status_of
from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.probe_options import ORT_ERRORS
from ort_recurrent.runtime.cache import folder as cache_folder
from ort_recurrent.runtime.cache.keys import digest_of, digest_of_file, own_name
from ort_recurrent.runtime.locks import process_lock

if TYPE_CHECKING:
    from ort_recurrent.compiler.graph.split_model import SplitModel

Record = dict[str, Any]
Loaded = TypeVar("Loaded")

_RECORD_FILE = "record"
_MAX_BYTES_IN_MEMORY = 128 << 20
_MAX_ENTRIES_IN_MEMORY = 1024


class DamagedEntry(ValueError):
    """An entry's files do not match their checksums, or another user could have written them."""

    def __init__(self) -> None:
        super().__init__("the cache's copy of the model is damaged")


class ModelInMemory:
    """A stored model that is held as bytes."""

    def __init__(self, data: bytes, ops: list[str], is_one_node: bool) -> None:
        self.ops = ops  # those for which our library has kernels
        self.is_one_node = is_one_node
        self.data = data
        self.identity = digest_of(data)

    def load_with(self, load: Callable[[str | bytes], Loaded]) -> Loaded:
        """Call ``load`` with the model's bytes, and return its result."""
        return load(self.data)

    def read(self) -> SplitModel:
        """Parse the model. This imports `onnx`."""
        from ort_recurrent.compiler.graph.split_model import SplitModel

        return SplitModel.of(self.data)


class _MappedFile:
    """A file that stays readable when it is removed, and takes no memory until it is read."""

    def __init__(self, path: Path, checksum: str) -> None:
        self.path, self._checksum = path, checksum
        self._mapping = mapped(path)

    def content(self) -> memoryview:
        """Return the file's bytes. Raises DamagedEntry if they have changed."""
        # Reading past the end of a file that has shrunk would end the process.
        status = status_of(self.path)
        has_shrunk = status is not None and status.st_size < len(self._mapping)
        if has_shrunk or digest_of(self._mapping) != self._checksum:
            raise DamagedEntry
        return self._mapping


class ModelOnDisk:
    """A stored model in two files. ORT maps the weights, so the system can reclaim their memory."""

    def __init__(
        self, graph: _MappedFile, weights: _MappedFile, ops: list[str], is_one_node: bool
    ) -> None:
        self.ops, self.is_one_node = ops, is_one_node
        self._graph, self._weights = graph, weights
        self.identity = graph.path.stem

    def load_with(self, load: Callable[[str | bytes], Loaded]) -> Loaded:
        """Call ``load`` with the model's path or, if the files were removed, with its bytes."""
        try:
            return load(str(self._graph.path))
        except ORT_ERRORS as error:
            reraise_interrupt(error)
            is_in_place = status_of(self._graph.path) and status_of(self._weights.path)
            if is_in_place or (data := self.read().serialized()) is None:
                raise
            return load(data)

    def read(self) -> SplitModel:
        """Parse the model, with its weights. This imports `onnx`."""
        from ort_recurrent.compiler.graph.split_model import SplitModel

        model = SplitModel.of(bytes(self._graph.content()))
        model.take_from_files({self._weights.path.name: self._weights.content()})
        return model


StoredModel = ModelInMemory | ModelOnDisk


class Entry(NamedTuple):
    """What the cache holds for one key."""

    record: Record
    model: StoredModel | None = None


# So that the sessions of one model share one object, and with it bytes or mappings.
_in_use: weakref.WeakValueDictionary[str, StoredModel] = weakref.WeakValueDictionary()
_in_memory: dict[str, tuple[Entry, int]] = {}  # with their sizes; the last used comes last
_memory_lock = process_lock()


class Cache:
    """The entries in a folder, if there is one, and those that the process keeps."""

    def __init__(
        self,
        folder: Path | None,
        *,
        keeps: bool,
        may_write: bool,
        added_in: Path | None = None,
        adds: Literal["", "private", "public"] = "",
    ) -> None:
        """``added_in`` is where to find what `cache add` wrote; with ``adds``, this writes such."""
        self._folder, self._added_in, self._adds = folder, added_in or folder, adds
        self.writes_to_folder = folder is not None
        self._keeps = keeps  # whether an entry in memory may outlast its sessions
        self._may_write = may_write  # whether a model too large for memory may go to a file

    def get(self, key: str) -> Entry | None:
        """Return a key's entry, from the folder or else from memory, or None."""
        if self._folder and (entry := _read_entry(self._path(self._folder, key), bool(self._adds))):
            return entry
        if self._added_in and (
            entry := _read_entry(cache_folder.entry_path(self._added_in, key), is_added=True)
        ):
            return entry
        with _memory_lock:
            if not self._keeps or key not in _in_memory:
                return None
            _in_memory[key] = _in_memory.pop(key)
            return _in_memory[key][0]

    def is_in_folder(self, key: str) -> bool:
        """Return whether this cache has written an entry for the key."""
        return bool(self._folder and status_of(self._path(self._folder, key)))

    def note(self, key: str, record: Record) -> None:
        """Keep a record that has no model, in the place of any that the key had."""
        if self._folder:
            cache_folder.remove(self._path(self._folder, key))
        if not self._put_in_folder(key, record, None):
            self._keep(key, Entry(record), 0)

    def will_map(self, model: SplitModel) -> bool:
        """Return whether such a model goes to files, whose pages our kernels can let go of."""
        fits = model.size() <= cache_folder.MAX_BYTES
        return self._folder is not None and fits and sys.platform == "linux"

    def put(self, key: str, record: Record, model: SplitModel) -> StoredModel | None:
        """Store a model, and return it; None if it is past 2 GB and may not be written."""
        if entry := self._put_in_folder(key, record, model):
            return entry.model
        if (data := model.serialized()) is None:
            return _in_temporary_folder(key, model) if self._may_write else None
        stored = _shared(ModelInMemory(data, model.library_ops(), model.is_one_node()))
        self._keep(key, Entry(record, stored), len(data))
        return stored

    def _path(self, folder: Path, key: str) -> Path:
        return cache_folder.entry_path(folder, key if self._adds else own_name(key))

    def _put_in_folder(self, key: str, record: Record, model: SplitModel | None) -> Entry | None:
        if self._folder is None or (model and model.size() > cache_folder.MAX_BYTES):
            return None
        path = self._path(self._folder, key)
        if entry := _read_entry(path, bool(self._adds)):
            return entry
        with ignoring(OSError):  # no room, no right, or another process was first
            _write_entry(path, record, model, is_public=self._adds == "public")
        entry = _read_entry(path, bool(self._adds))
        with ignoring(OSError):
            cache_folder.trim_after_adding(path)
        return entry

    def _keep(self, key: str, entry: Entry, model_bytes: int) -> None:
        size = model_bytes + len(repr(entry.record)) + 1024
        if not self._keeps or size > _MAX_BYTES_IN_MEMORY:
            return
        with _memory_lock:
            _in_memory[key] = entry, size
            total = sum(size for _, size in _in_memory.values())
            while total > _MAX_BYTES_IN_MEMORY or len(_in_memory) > _MAX_ENTRIES_IN_MEMORY:
                total -= _in_memory.pop(next(iter(_in_memory)))[1]


def _shared(model: StoredModel) -> StoredModel:
    return _in_use.setdefault(model.identity, model)


def _create(path: Path) -> BinaryIO:
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600))


def _write_entry(
    path: Path, record: Record, model: SplitModel | None, is_public: bool = False
) -> None:
    """Write an entry. Nothing is synced to the disk: the checksums show what a crash has lost."""
    checksums = {}
    with cache_folder.new_entry(path.parent, path.stem, is_public=is_public) as entry:
        if model:
            record = record | {"ops": model.library_ops(), "is_one_node": model.is_one_node()}
            # A new name each time, so that a graph never meets the weights of a rebuilt entry.
            stem = os.urandom(8).hex()
            names = f"{stem}.onnx", f"{stem}.data"
            with _create(entry / names[0]) as graph, _create(entry / names[1]) as weights:
                graph.write(model.write(weights, names[1]))
                weights.write(b"\0")  # an empty file cannot be mapped
            checksums = {name: digest_of_file(entry / name) for name in names}
        text = json.dumps({"key": path.stem, "record": record, "files": checksums}).encode()
        with _create(entry / _RECORD_FILE) as file:
            file.write(b"%s\n%s" % (digest_of(text).encode(), text))


def read_record(entry: Path) -> tuple[Record, dict[str, str]]:
    """Return an entry's record, and the checksums of its files. Raises OSError or ValueError."""
    checksum, _, text = (entry / _RECORD_FILE).read_bytes().partition(b"\n")
    if checksum != digest_of(text).encode():
        raise DamagedEntry
    content = json.loads(text)
    if content["key"] != entry.stem:
        raise DamagedEntry
    return content["record"], content["files"]


def _read_entry(path: Path, is_added: bool = False) -> Entry | None:
    """Return an entry. One that cannot be trusted is removed, to make way for a new one."""
    if (status := status_of(path, follow_links=False)) is None:
        return None
    try:
        if not cache_folder.is_trusted(status, is_added=is_added):
            raise DamagedEntry
        record, checksums = read_record(path)
        model = _read_model(path, record, checksums) if checksums else None
    except (OSError, ValueError) as error:
        reraise_interrupt(error)
        cache_folder.remove(path)
        return None
    with ignoring(OSError):
        os.utime(path)
    return Entry(record, model)


def _read_model(entry: Path, record: Record, checksums: dict[str, str]) -> StoredModel:
    files = {entry / name: checksum for name, checksum in checksums.items()}
    for path, checksum in files.items():
        if digest_of_file(path) != checksum:
            raise DamagedEntry
    if model := _in_use.get(next(iter(files)).stem):
        return model
    graph, weights = (_MappedFile(path, checksum) for path, checksum in files.items())
    return _shared(ModelOnDisk(graph, weights, record["ops"], record["is_one_node"]))


def _in_temporary_folder(key: str, model: SplitModel) -> StoredModel | None:
    """Write a model past 2 GB to files, which last as long as the sessions that may reload them."""
    import tempfile

    with ignoring(OSError):
        folder = tempfile.TemporaryDirectory(prefix="ort_recurrent.", ignore_cleanup_errors=True)
        path = cache_folder.entry_path(Path(folder.name), key)
        _write_entry(path, {}, model)
        entry = _read_entry(path)
        if entry and entry.model:
            weakref.finalize(entry.model, folder.cleanup)
            return entry.model
    return None

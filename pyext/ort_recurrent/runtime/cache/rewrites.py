"""Finds the rewritten form of a model: in the cache or, failing that, by running the graph pass.

A model has up to four entries, under these keys:

- Its stamp (a quick fingerprint): that it has nothing to gain. A huge model is then not even read.
- Its content: its `Outline`, and why it has nothing to gain if that is so.
- Its content and that of its external data: the rewritten model.
- Those and a session's options: what stock ORT reports of it (see `sessions.appearance`).

Only a miss imports `onnx`.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ort_recurrent.base.files import data_folders, find_data_file, is_in_memory, mapped
from ort_recurrent.base.interrupts import ignoring, import_whole, reraise_interrupt
from ort_recurrent.base.probe_options import probe_options
from ort_recurrent.runtime.cache import folder as cache_folder
from ort_recurrent.runtime.cache.entries import Cache, Record, StoredModel
from ort_recurrent.runtime.cache.graph_pass import run_pass
from ort_recurrent.runtime.cache.keys import digest_of, digest_of_file, key_of, stamp_of
from ort_recurrent.runtime.session_options import (
    check_opset,
    data_folder_serves_files,
    extension_op_in,
    has_op,
)

if TYPE_CHECKING:
    import onnx

    from ort_recurrent.base.precision import WeightType
    from ort_recurrent.compiler.graph.model_files import ModelLike
    from ort_recurrent.compiler.graph.split_model import SplitModel

GRAPH_PASS = "ort_recurrent.compiler.pipeline"
NOT_UTF8 = "it has text that is not UTF-8"

# A program may load any number of temporary copies of a model, so stamps share this many entries.
_STAMP_ENTRIES = 256


class Obstacle(Exception):
    """Raised, with the reason, when a model must not be rewritten for a session."""


class Settings(NamedTuple):
    """The arguments of the graph pass, as for `rewrite`."""

    weights: WeightType | None
    keep_float: tuple[str, ...]


class Outline(NamedTuple):
    """What must be known of a model to tell whether it suits a session's options."""

    initializers: list[str]
    files: list[str]  # of external data, as the model names them
    extension_op: str | None
    has_other_ops: bool  # of a library that the caller may have registered
    library_ops: list[str]  # those for which our library has kernels
    free_dimensions: list[list[str]]
    has_constant_branches: bool


class Rewritten(NamedTuple):
    """A rewritten model, and where in the cache it belongs."""

    model: StoredModel
    outline: Outline
    cache: Cache
    key: str  # covers the original's content
    stamp: str  # of the original, when it was looked up
    account: tuple[str, ...]  # of what became of its nodes

    def is_of(self, original: Path | bytes) -> bool:
        """Return whether the original is still what it was: a file may be replaced at any time."""
        with ignoring(OSError):
            return isinstance(original, bytes) or stamp_of(original) == self.stamp
        return False


class Found(NamedTuple):
    """The result of a look-up. ``rewritten`` is None if the model has nothing to gain."""

    outline: Outline
    rewritten: Rewritten | None
    reason: str = ""  # why the pass changed nothing; the model may have been rewritten before
    is_cached: bool = False


class CachedRewrite:
    """One look-up of one model, which runs the graph pass on a miss."""

    def __init__(
        self,
        given: ModelLike,
        settings: Settings,
        data_folder: str | None,
        *,
        is_mappable: bool,
        adds: bool = False,
    ) -> None:
        """The last two are as for `cache_for`."""
        self._given = Path(given) if isinstance(given, str | os.PathLike) else given
        self._settings = settings
        self._data_folder = data_folder
        self._is_mappable, self._adds = is_mappable, adds
        self._name = self._stamp = ""
        self._cache = Cache(None, keeps=False, may_write=True)  # its owner may change a ModelProto

    def find(self, check: Callable[[Outline], None]) -> Found:
        """Return the model's rewritten form, if it has one. Raises Obstacle.

        ``check`` is given the outline before any weights are read or the pass is run, and raises
        Obstacle if the model is not to be rewritten.
        """
        given = self._given
        if not isinstance(given, Path | bytes):
            return self._rewrite(given, "", check)
        try:
            self._cache = cache_for(given, is_mappable=self._is_mappable, adds=self._adds)
            self._name = os.path.abspath(given) if isinstance(given, Path) else ""
            self._stamp = stamp_of(given)
            if found := self._look_up(given, check):
                return found
            # The file may change at any time, so the key is of the very bytes that are rewritten.
            data = given.read_bytes() if isinstance(given, Path) else given
        except (OSError, ValueError) as error:
            reraise_interrupt(error)
            raise Obstacle(error) from None  # ORT has its own errors
        return self._rewrite(data, digest_of(data), check)

    def _look_up(self, given: Path | bytes, check: Callable[[Outline], None]) -> Found | None:
        entry = self._cache.get(self._stamp_key())
        is_its_own = entry and entry.record["of"] == self._stamp_with_settings()
        if entry and is_its_own and (found := self._unchanged(entry.record)):
            return found
        digest = digest_of_file(given) if isinstance(given, Path) else digest_of(given)
        if not (entry := self._cache.get(self._outline_key(digest))):
            return None
        if "reason" in entry.record:
            if found := self._unchanged(entry.record):
                self._note_stamp(entry.record)
            return found
        outline = Outline(*entry.record["outline"])
        check(outline)
        digests = [digest_of_file(file) for file in self._data_files(outline).values()]
        key = self._model_key(digest, digests)
        if not (entry := self._cache.get(key)) or entry.model is None:
            return None
        account = tuple(entry.record["account"])
        rewritten = Rewritten(entry.model, outline, self._cache, key, self._stamp, account)
        return Found(outline, rewritten, entry.record["reason"], is_cached=True)

    def _unchanged(self, record: Record) -> Found | None:
        outline = Outline(*record["outline"])
        if record["stamps"] != self._stamps(outline):
            return None
        return Found(outline, None, record["reason"], is_cached=True)

    def _rewrite(
        self, given: bytes | onnx.ModelProto, digest: str, check: Callable[[Outline], None]
    ) -> Found:
        import_whole(GRAPH_PASS)
        model = parse(given)
        if not model.is_utf8():
            outline = Outline([], [], extension_op_in(model.proto), False, [], [], False)
            return self._left_alone(digest, outline, [], NOT_UTF8)
        outline = outline_of(model)
        check(outline)
        stamps = self._stamps(outline)
        files = self._read_external_data(model, outline)
        is_mapped = self._cache.will_map(model)
        result, reason, is_bug, account = run_pass(model, *self._settings, is_mapped)
        if result is None:
            if not model.has_own_ops():
                if is_bug:
                    return Found(outline, None, reason)
                return self._left_alone(digest, outline, stamps, reason)
            result = model

        def check_sources() -> None:
            if self._stamps(outline) != stamps:
                raise Obstacle("its external data changed while it was read")

        result.check_sources = check_sources
        key = self._model_key(digest, [digest_of(file) for file in files.values()])
        record = {"name": self._name, "reason": reason, "account": account}
        stored = self._cache.put(key, record, result)
        if stored is None:
            raise Obstacle("rewritten, it is past 2 GB, and cannot be written to a file")
        self._note_outline(digest, {"outline": outline})
        rewritten = Rewritten(stored, outline, self._cache, key, self._stamp, account)
        return Found(outline, rewritten, reason)

    def _left_alone(
        self, digest: str, outline: Outline, stamps: list[str] | None, reason: str
    ) -> Found:
        """Remember that the model has nothing to gain."""
        record = {"outline": outline, "reason": reason, "stamps": stamps}
        self._note_stamp(record)
        self._note_outline(digest, record, name=self._name)
        return Found(outline, None, reason)

    def _note_outline(self, digest: str, record: Record, **named: str) -> None:
        self._cache.note(self._outline_key(digest), record | named)
        if self._adds and not record["outline"].files:  # for hosts that load the file's bytes
            self._cache.note(self._outline_key(digest, as_bytes=True), record)

    def _note_stamp(self, record: Record) -> None:
        unnamed = {key: value for key, value in record.items() if key != "name"}
        self._cache.note(self._stamp_key(), unnamed | {"of": self._stamp_with_settings()})

    def _stamp_with_settings(self) -> str:
        return key_of(self._stamp, self._settings)

    def _stamp_key(self) -> str:
        return key_of("stamp", int(self._stamp_with_settings(), 16) % _STAMP_ENTRIES)

    def _outline_key(self, digest: str, *, as_bytes: bool = False) -> str:
        has_folder = isinstance(self._given, Path) or bool(self._data_folder)
        return key_of("outline", digest, self._settings, has_folder and not as_bytes)

    def _model_key(self, digest: str, data_digests: list[str]) -> str:
        return key_of("model", digest, data_digests, self._settings)

    def _data_files(self, outline: Outline) -> dict[str, Path]:
        """Return the files that ORT would read. Any that are left out are unknown to the pass."""
        if not outline.files or not isinstance(self._given, Path | bytes):
            return {}
        try:
            named = self._data_folder
            if named and isinstance(self._given, Path) and not data_folder_serves_files():
                named = None
            folders = data_folders(self._given, named)
            return {name: find_data_file(name, folders) for name in outline.files if folders}
        except (OSError, ValueError) as error:
            reraise_interrupt(error)
            raise Obstacle(f"its external data cannot be read: {error}") from None

    def _stamps(self, outline: Outline) -> list[str] | None:
        with ignoring(Obstacle, OSError):
            return [stamp_of(file) for file in self._data_files(outline).values()]
        return None

    def _read_external_data(self, model: SplitModel, outline: Outline) -> dict[str, memoryview]:
        try:
            files = {name: mapped(file) for name, file in self._data_files(outline).items()}
            model.take_from_files(files)
        except (OSError, ValueError) as error:
            reraise_interrupt(error)
            raise Obstacle(f"its external data cannot be read: {error}") from None
        return files


def cache_for(given: Path | bytes, *, is_mappable: bool, adds: bool = False) -> Cache:
    """Return a cache that writes a model to a disk only if it came from one, or `cache add` asks.

    ``is_mappable`` says whether the session may read its weights from the cache's files.
    """
    keeps = not cache_folder.is_off()
    usual = cache_folder.cache_folder() if is_mappable else None
    if isinstance(given, bytes):
        return Cache(None, keeps=keeps, may_write=False, added_in=usual)
    status = given.stat()
    if not stat.S_ISREG(status.st_mode):
        raise Obstacle("it is not a file")  # reading a pipe would leave nothing for ORT
    if adds:
        is_public = all(map(cache_folder.is_public, files_of(given)))
        return Cache(usual, keeps=False, may_write=False, adds="public" if is_public else "private")
    # Decrypted weights are handed over in a file that has no name, as a memfd, or that is in RAM.
    has_name = status.st_nlink > 0
    may_write = has_name and not is_in_memory(given)
    folder = usual if has_name else None
    if folder and not may_write and not is_in_memory(folder):
        folder = None
    return Cache(folder, keeps=keeps, may_write=may_write, added_in=usual)


def files_of(model: Path) -> list[Path]:
    """Return a model's own file, and those of its external data. Raises Obstacle or OSError."""
    names = outline_of(parse(model.read_bytes())).files
    return [model, *(find_data_file(name, data_folders(model, None)) for name in names)]


def parse(given: bytes | onnx.ModelProto) -> SplitModel:
    """Return the model, split. Raises Obstacle if it is none, or ORT's error if it is too new."""
    from ort_recurrent.compiler.graph.split_model import SplitModel

    try:
        model = SplitModel.of(given)
    except ValueError as error:
        reraise_interrupt(error)
        raise Obstacle(error) from None  # ORT may know the format, and has its own errors if not
    check_opset(model.proto)
    return model


def outline_of(model: SplitModel) -> Outline:
    """Return the model's outline. Raises Obstacle."""
    try:
        files = model.files()
    except ValueError as error:
        reraise_interrupt(error)
        raise Obstacle(error) from None
    return Outline(
        model.initializer_names(),
        files,
        extension_op_in(model.proto),
        not all(has_op(probe_options(), domain, op) for domain, op in model.unknown_ops()),
        model.library_ops(),
        model.free_dimensions(),
        model.has_constant_branches(),
    )

"""The rewritten form of a model: from the cache or, failing that, from the graph pass.

A model has up to three entries:

- By its *stamp*, if it has nothing to gain. Such a model may be huge, and is then not even read.
- By its content: its `Outline`, and why it has nothing to gain if that is so.
- By its content and that of its external data: the rewritten model.

Only a miss imports `onnx`.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ort_recurrent.base.data_files import data_folders, find_data_file
from ort_recurrent.runtime import cache_folder
from ort_recurrent.runtime.cache_entries import Cache, Record, StoredModel
from ort_recurrent.runtime.cache_keys import digest_of, digest_of_file, key_of, stamp_of
from ort_recurrent.runtime.session_options import check_opset, extension_op_in

if TYPE_CHECKING:
    import onnx

    from ort_recurrent.base.precision import WeightType
    from ort_recurrent.graph.model_files import ModelLike
    from ort_recurrent.transforms.for_session import SplitModel


class Obstacle(Exception):
    """Why a model must not be rewritten."""


class Settings(NamedTuple):
    weights: WeightType | None
    keep_float: tuple[str, ...]


class Outline(NamedTuple):
    """What must be known of a model to tell whether it suits a session's options."""

    initializers: list[str]
    files: list[str]  # of external data, as the model names them
    extension_op: str | None
    has_other_ops: bool  # of a library that the caller may have registered


class Found(NamedTuple):
    outline: Outline
    model: StoredModel | None
    reason: str = ""  # why the pass changed nothing; the model may have been rewritten before
    is_cached: bool = False


class CachedRewrite:
    def __init__(
        self, given: ModelLike, settings: Settings, data_folder: str | None, *, is_mappable: bool
    ) -> None:
        """``is_mappable`` says whether the session may read its weights from the cache's files."""
        self._given = Path(given) if isinstance(given, str | os.PathLike) else given
        self._settings = settings
        is_file = isinstance(self._given, Path)
        is_message = not isinstance(self._given, Path | bytes)  # which its owner may change
        self._folders = []
        if isinstance(self._given, Path | bytes):
            self._folders = data_folders(self._given, data_folder)
        self._name = os.path.abspath(self._given) if isinstance(self._given, Path) else ""
        self.cache = Cache(
            cache_folder.cache_folder() if is_file and is_mappable else None,
            keeps=not is_message and not cache_folder.is_off(),
            may_write=is_file or is_message,
        )

    def find(self, check: Callable[[Outline], None]) -> Found:
        """Raises Obstacle, as ``check`` does for a model that is not to be rewritten."""
        if not isinstance(self._given, Path | bytes):
            return self._rewrite(self._given, "", "", check)
        try:
            if isinstance(self._given, Path) and not self._given.is_file():
                raise Obstacle("it is not a file")  # reading a pipe would leave nothing for ORT
            stamp_key = key_of("stamp", stamp_of(self._given), self._settings)
            if found := self._look_up(self._given, stamp_key, check):
                return found
            # The file may change at any time, so the key is of the very bytes that are rewritten.
            data = self._given.read_bytes() if isinstance(self._given, Path) else self._given
        except OSError as error:
            raise Obstacle(error) from None  # ORT has its own errors
        return self._rewrite(data, digest_of(data), stamp_key, check)

    def _look_up(
        self, given: Path | bytes, stamp_key: str, check: Callable[[Outline], None]
    ) -> Found | None:
        if (entry := self.cache.get(stamp_key)) and (found := self._unchanged(entry.record)):
            return found
        digest = digest_of_file(given) if isinstance(given, Path) else digest_of(given)
        if not (entry := self.cache.get(self._outline_key(digest))):
            return None
        if "reason" in entry.record:
            if found := self._unchanged(entry.record):
                self.cache.note(stamp_key, entry.record)
            return found
        outline = Outline(*entry.record["outline"])
        check(outline)
        digests = [digest_of_file(file) for file in self._data_files(outline).values()]
        if not (entry := self.cache.get(self._model_key(digest, digests))):
            return None
        return Found(outline, entry.model, entry.record["reason"], is_cached=True)

    def _unchanged(self, record: Record) -> Found | None:
        outline = Outline(*record["outline"])
        if record["stamps"] != self._stamps(outline):
            return None
        return Found(outline, None, record["reason"], is_cached=True)

    def _rewrite(
        self,
        given: bytes | onnx.ModelProto,
        digest: str,
        stamp_key: str,
        check: Callable[[Outline], None],
    ) -> Found:
        from ort_recurrent.transforms.for_session import Unchanged, rewrite_for_session

        model, outline = _parse(given)
        check(outline)
        stamps = self._stamps(outline)
        files = self._read_external_data(model, outline)
        result, reason = rewrite_for_session(model, *self._settings), ""
        if isinstance(result, Unchanged):
            if not model.has_own_ops():
                if not result.is_bug:
                    record = {"outline": outline, "reason": result.reason, "stamps": stamps}
                    self.cache.note(stamp_key, record)
                    self.cache.note(self._outline_key(digest), record | {"name": self._name})
                return Found(outline, None, result.reason)
            reason = result.reason
            result = model

        def check_sources() -> None:
            if self._stamps(outline) != stamps:
                raise Obstacle("its external data changed while it was read")

        result.check_sources = check_sources
        key = self._model_key(digest, [digest_of(file) for file in files.values()])
        stored = self.cache.put(key, {"name": self._name, "reason": reason}, result)
        if stored is None:
            raise Obstacle("rewritten, it is past 2 GB, and would have to be written to a file")
        self.cache.note(self._outline_key(digest), {"outline": outline})
        return Found(outline, stored, reason)

    def _outline_key(self, digest: str) -> str:
        return key_of("outline", digest, self._settings, bool(self._folders))

    def _model_key(self, digest: str, data_digests: list[str]) -> str:
        return key_of("model", digest, data_digests, self._settings)

    def _data_files(self, outline: Outline) -> dict[str, Path]:
        if not self._folders:
            return {}  # the weights are then unknown to the pass, and ORT's to find
        try:
            return {name: find_data_file(name, self._folders) for name in outline.files}
        except (OSError, ValueError) as error:
            raise Obstacle(f"its external data cannot be read: {error}") from None

    def _stamps(self, outline: Outline) -> list[str] | None:
        try:
            return [stamp_of(file) for file in self._data_files(outline).values()]
        except (Obstacle, OSError):
            return None

    def _read_external_data(self, model: SplitModel, outline: Outline) -> dict[str, memoryview]:
        try:
            files = {name: _mapped(file) for name, file in self._data_files(outline).items()}
            model.take_from_files(files)
        except (OSError, ValueError) as error:
            raise Obstacle(f"its external data cannot be read: {error}") from None
        return files


def _parse(given: bytes | onnx.ModelProto) -> tuple[SplitModel, Outline]:
    from ort_recurrent.transforms.for_session import SplitModel

    try:
        model = SplitModel.of(given)
        outline = Outline(
            model.initializer_names(),
            model.files(),
            extension_op_in(model.proto),
            model.has_other_ops(),
        )
    except ValueError as error:
        raise Obstacle(error) from None  # ORT may know the format, and has its own errors if not
    check_opset(model.proto)
    return model, outline


def _mapped(path: Path) -> memoryview:
    """Return a file's bytes, of which only those that are used will be read."""
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

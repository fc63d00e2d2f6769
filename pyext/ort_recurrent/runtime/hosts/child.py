"""The process that the native resolver (csrc/hosts) starts on a miss of the cache.

Its standard input is a socket, on which it gets the model. It answers there with a length, a line
of JSON and, if the rewritten model did not go into the cache, that model's bytes.
"""

import argparse
import json
import os
import sys
from pathlib import Path

import onnx

from ort_recurrent.base.files import data_folders, find_data_file, mapped
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import escaped
from ort_recurrent.compiler.graph.split_model import SplitModel
from ort_recurrent.runtime.cache import folder as cache_folder
from ort_recurrent.runtime.cache.entries import Cache, ModelInMemory, Record
from ort_recurrent.runtime.cache.graph_pass import run_pass
from ort_recurrent.runtime.cache.keys import digest_of
from ort_recurrent.runtime.cache.rewrites import (
    NOT_UTF8,
    Obstacle,
    Outline,
    cache_for,
    outline_of,
    parse,
)
from ort_recurrent.runtime.session_options import CallersOptions, default_options
from ort_recurrent.runtime.sessions.appearance import stock_appearance


def main() -> None:
    """Answer one request."""
    parser = argparse.ArgumentParser()
    for name in "key", "digest", "kind", "cache", "weights", "file", "folder", "stamp":
        parser.add_argument(f"--{name}", default="")
    parser.add_argument("--add", action="store_true")
    arguments = parser.parse_args()
    os.environ[cache_folder.VARIABLE] = arguments.cache or "off"
    data = sys.stdin.buffer.read()
    if digest_of(data) != arguments.digest:
        sys.exit("the host ended before it had sent the model")
    try:
        record, model = _Request(arguments, data).answer()
    except Exception as error:  # the host runs the original, and logs this
        reraise_interrupt(error)
        record, model = {"fault": escaped(str(error) or type(error).__name__)}, b""
    with open(sys.stdin.fileno(), "wb") as channel:
        line = json.dumps(record).encode() + b"\n"
        channel.write((len(line) + len(model)).to_bytes(8, sys.byteorder) + line)
        channel.write(model)
    os._exit(0)  # the host waits for us, and tidying up takes long


class _Request:
    def __init__(self, arguments: argparse.Namespace, data: bytes) -> None:
        self._arguments, self._data = arguments, data
        self._file = Path(arguments.file) if arguments.file else None
        self._cache = cache_for(self._file or data, is_mappable=True, adds=arguments.add)
        self._named = {"name": escaped(arguments.file), "host": arguments.kind}

    def answer(self) -> tuple[Record, bytes]:
        try:
            model = parse(self._data)
        except Obstacle as obstacle:
            return self._no_gain(str(obstacle))
        if not model.is_utf8():
            return self._no_gain(NOT_UTF8)
        outline = outline_of(model)
        if outline.files and self._file is None:
            return {"no_gain": "its external data cannot be read"}, b""
        files = self._external_data(outline)
        model.take_from_files(files)
        digests = [digest_of(file) for file in files.values()]
        passed = run_pass(model, self._arguments.weights or None, (), self._cache.will_map(model))
        if passed.is_bug:
            raise RuntimeError(passed.reason)
        if passed.model is None and not model.has_own_ops():
            return self._no_gain(passed.reason)
        rewritten = passed.model or model
        if self._arguments.kind == "model":
            self._declare_stocks_shapes(rewritten.proto, outline)
        if digests != [digest_of(file) for file in files.values()]:
            raise Obstacle("its external data changed while it was read")
        return self._stored(rewritten, outline, digests)

    def _external_data(self, outline: Outline) -> dict[str, memoryview]:
        if self._file is None:
            return {}
        folders = [Path(self._arguments.folder), *data_folders(self._file, None)]
        return {name: mapped(find_data_file(name, folders)) for name in outline.files}

    def _declare_stocks_shapes(self, rewritten: onnx.ModelProto, outline: Outline) -> None:
        """A host may size its buffers by what the session reports of its outputs."""
        original = self._file if outline.files and self._file else self._data
        appearance = stock_appearance(original, outline, CallersOptions(default_options()), ())
        if appearance is None:
            return
        ports = onnx.load_from_string(bytes.fromhex(appearance.stand_in)).graph.input
        # ORT reports an unknown rank as it does a scalar's.
        types = {port.name: port.type for port in ports if port.type.tensor_type.shape.dim}
        for output in rewritten.graph.output:
            if output.name in types:
                output.type.CopyFrom(types[output.name])

    def _stored(
        self, model: SplitModel, outline: Outline, digests: list[str]
    ) -> tuple[Record, bytes]:
        key, record = self._arguments.key, {}
        if outline.files:
            record = {"data_files": outline.files}
            self._cache.note(key, record)
            key = digest_of(" ".join([key, *digests]).encode())
        stored = self._cache.put(key, self._named | {"reason": ""}, model)
        if isinstance(stored, ModelInMemory):
            return record | {"ops": stored.ops, "is_one_node": stored.is_one_node}, stored.data
        if not self._cache.is_in_folder(key):
            raise Obstacle("rewritten, it is past 2 GB, and cannot be written to the cache")
        return {}, b""

    def _no_gain(self, reason: str) -> tuple[Record, bytes]:
        record = {"no_gain": escaped(reason)}
        if self._cache.writes_to_folder:
            self._cache.note(self._arguments.key, record | self._named | {"reason": reason})
            if self._arguments.stamp:
                self._cache.note(self._arguments.stamp, record)
        else:
            # This spares every later start a child. The reason stays out, as it names nodes.
            cache = Cache(cache_folder.cache_folder(), keeps=False, may_write=False)
            cache.note(self._arguments.key, {"no_gain": "it has nothing to gain"})
        return record, b""

"""Builds and runs the programs of tests/native that stand for users' hosts."""

import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import ort_recurrent

ROOT = Path(__file__).parents[2]
ORT_HEADERS = ROOT / "third_party/include/onnxruntime"
ORT_LIBRARY = next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so*"), None)
CAN_BUILD = bool(ORT_LIBRARY) and ORT_HEADERS.exists()
RUN = [sys.executable, "-m", "ort_recurrent", "run"]
REPORT = ["--report"]
OPTION = f"library={ort_recurrent.get_library_path(rewrite=True)}"

needs_hosts = pytest.mark.skipif(
    not CAN_BUILD,
    reason="needs Linux, and the headers that a build in this checkout fetches",
)
both_ways = pytest.mark.parametrize("way", ["run", "option"])


@functools.cache
def _scratch():
    scratch = tempfile.TemporaryDirectory(prefix="hosts.")
    os.chmod(scratch.name, 0o755)
    for name in "libonnxruntime.so", "libonnxruntime.so.1":  # the wheel has neither name
        Path(scratch.name, name).symlink_to(ORT_LIBRARY)
    return scratch


def library_folder():
    """Return a folder in which a linker and a loader find ORT."""
    return Path(_scratch().name)


@functools.cache
def built(source, *flags):
    """Compile a program once, and return its path."""
    folder, package = library_folder(), Path(ort_recurrent.get_library_path()).parent
    program = Path(tempfile.mkdtemp(dir=folder), Path(source).stem)
    program.parent.chmod(0o755)
    compiler = ["cc"] if source.endswith(".c") else ["c++", "-std=c++17"]
    subprocess.run(
        [
            *(*compiler, "-O1", "-Wall", "-Wextra", "-Werror", "-pthread", ROOT / source, *flags),
            *("-isystem", ORT_HEADERS, "-I", ort_recurrent.get_include(), "-o", program),
            *("-L", folder, "-L", package, f"-Wl,-rpath,{folder}:{package}", "-Wl,--as-needed"),
            *("-lort_recurrent", "-lonnxruntime", "-ldl"),
        ],
        check=True,
    )
    return program


def write_tensors(path, arrays):
    with open(path, "wb") as file:
        for name, array in arrays.items():
            array = np.asarray(array)
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            numbers = " ".join(map(str, [kind, array.ndim, *array.shape, array.nbytes]))
            file.write(f"{name}\n{numbers}\n".encode() + array.tobytes())
    return path


def read_tensors(path):
    file, arrays = io.BytesIO(Path(path).read_bytes()), {}
    while name := file.readline():
        kind, _, *shape, size = map(int, file.readline().split())
        dtype = helper.tensor_dtype_to_np_dtype(kind)
        arrays[name[:-1].decode()] = np.frombuffer(file.read(size), dtype).reshape(shape)
    return arrays


class Hosted(NamedTuple):
    outputs: dict | None  # None if it failed
    seen: dict
    log: str


def host(model, feeds, *options, way=None, flags=(), command=(), environment=None, user=None):
    """Run tests/native/host.cc as stock, or with ``way`` as "run" or "option".

    ``flags`` are those of `run`. ``command`` starts another build of the host.
    """
    command = command or [built("tests/native/host.cc")]
    if way == "option" and OPTION not in options:
        options = (*options, OPTION)
    before = [*RUN, *flags] if way == "run" or flags else []
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        files = write_tensors(Path(folder, "inputs"), feeds), Path(folder, "outputs")
        done = subprocess.run(
            [*before, *command, model, *files, *options],
            env=os.environ | (environment or {}),
            user=user,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=600,
        )
        assert done.returncode in (0, 1), (done.returncode, done.stderr)
        if done.returncode:
            return Hosted(None, {}, done.stderr)
        return Hosted(read_tensors(files[1]), json.loads(done.stdout), done.stderr)

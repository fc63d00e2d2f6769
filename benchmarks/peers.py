"""Other runtimes, in float32 and with their buffers reused."""

import contextlib
import ctypes
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import ort_recurrent
from report import PACKAGES
from runtimes import Call, Feeds, Runner
from settings import Settings
from shapes import Shape

# Importing OpenVINO's converter sends telemetry, and `import openvino` does without it if it must.
sys.modules["openvino.tools.ovc"] = None

# The `mnnconvert` command installs a telemetry client, so this calls the native converter.
MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"
MNN_CONVERSIONS = {"loops": [], "kernels": ["--useOriginRNNImpl"]}

# How a peer says that it cannot load or run a model.
REFUSALS = (RuntimeError, ValueError)


def installed(settings: Settings, *names: str) -> list[str]:
    if not settings.peers:
        return []
    found = [name for name in names if importlib.util.find_spec(PACKAGES[name])]
    for name in names:
        if name not in found:
            print(f"{name} is not installed, and is left out.")
    return found


def setups(peer: str, path: Path, feeds: Feeds, threads: int) -> list[Callable[[], Runner]]:
    """Return each way in which the peer may be fastest on the static model in this file."""
    if peer == "OpenVINO":
        return [partial(openvino, onnx.load(path), feeds, threads)]
    candidates = {
        "kernels-session": partial(mnn_session, path, "kernels", threads),
        "loops-session": partial(mnn_session, path, "loops", threads),
        "loops-module": partial(mnn_module, path, "loops", feeds, threads),
    }
    return [
        set_up
        for name, set_up in candidates.items()
        if _works(set_up, feeds, path.with_suffix(f".{metadata.version('MNN')}.{name}.exit"))
    ]


def _works(set_up: Callable[[], Runner], feeds: Feeds, record: Path) -> bool:
    """MNN crashes on some models, so each setup is first tried, once, in another process."""
    if not record.exists():
        child = multiprocessing.get_context("spawn").Process(target=_try_once, args=(set_up, feeds))
        child.start()
        child.join()
        record.write_text(str(child.exitcode))
    return record.read_text() == "0"


def _try_once(set_up: Callable[[], Runner], feeds: Feeds) -> None:
    try:
        with silenced():
            set_up()(feeds)
    except REFUSALS:
        sys.exit(1)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """MNN prints from C++, into the middle of our tables."""
    sys.stdout.flush()
    saved = os.dup(1)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


def openvino(model: onnx.ModelProto, feeds: Feeds, threads: int) -> Runner:
    import openvino as ov

    core = ov.Core()
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    names = [value.name for value in model.graph.input if value.name in feeds]
    read = core.read_model(model.SerializeToString())
    read.reshape({name: feeds[name].shape for name in names})
    request = core.compile_model(read, "CPU", settings).create_infer_request()
    buffers = {name: request.get_tensor(name).data for name in names}

    def run(given: Feeds) -> Sequence[np.ndarray]:
        for name, buffer in buffers.items():
            buffer[...] = given[name]
        return request.infer(share_outputs=True).to_tuple()

    return run


def mnn_session(path: Path, conversion: str, threads: int) -> Runner:
    import MNN

    graph = onnx.load(path).graph
    interpreter = MNN.Interpreter(str(_converted_for_mnn(path, conversion)))
    session = interpreter.createSession(
        {"backend": "CPU", "precision": "high", "numThread": threads}
    )
    inputs = {v.name: interpreter.getSessionInput(session, v.name) for v in graph.input}
    outputs = [interpreter.getSessionOutput(session, v.name) for v in graph.output]
    # These arrays are views of the session's own memory.
    buffers = {name: tensor.getNumpyData() for name, tensor in inputs.items()}
    results = [tensor.getNumpyData() for tensor in outputs]

    def run(given: Feeds) -> Sequence[np.ndarray]:
        for name, buffer in buffers.items():
            buffer[...] = given[name]
        if interpreter.runSession(session):
            raise RuntimeError("MNN could not run the model")
        return results

    return run


def mnn_module(path: Path, conversion: str, feeds: Feeds, threads: int) -> Runner:
    """A call costs more than a session's, but only a module runs every loop."""
    from MNN import expr, nn

    graph = onnx.load(path).graph
    names = [value.name for value in graph.input]
    module = nn.load_module_from_file(
        str(_converted_for_mnn(path, conversion)),
        names,
        [value.name for value in graph.output],
        shape_mutable=False,
        precision_mode=expr.PrecisionMode.High,
        thread_num=threads,
    )
    # MNN has no 64-bit integers.
    types = {name: np.float32 if feeds[name].dtype.kind == "f" else np.int32 for name in names}
    elements = {np.float32: expr.float, np.int32: expr.int}

    def variable(array: np.ndarray, dtype: type) -> Any:
        array = np.ascontiguousarray(array, dtype)
        return expr.const(array, list(array.shape), expr.NCHW, elements[dtype])

    def run(given: Feeds) -> Sequence[np.ndarray]:
        outputs = module.forward([variable(given[name], dtype) for name, dtype in types.items()])
        if len(outputs) != len(graph.output):
            raise RuntimeError("MNN could not run the model")
        return [output.read().copy() for output in outputs]

    return run


def _converted_for_mnn(path: Path, conversion: str) -> Path:
    target = path.with_suffix(f".{metadata.version('MNN')}.{conversion}.mnn")
    if not target.exists():
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, "model.mnn")
            files = ["-f", "ONNX", "--modelFile", path.resolve(), "--MNNModel", draft.resolve()]
            flags = ["--keepInputFormat=1", *MNN_CONVERSIONS[conversion]]
            command = [sys.executable, "-c", MNN_CONVERTER, *files, *flags]
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if not draft.exists():
                raise RuntimeError(f"MNN could not convert the model: {result.stdout[-300:]}")
            draft.replace(target)
    return target


def pytorch(shape: Shape, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    layer = getattr(torch.nn, shape.op)(
        shape.inputs, shape.hidden, bidirectional=shape.directions == 2
    )
    orders = ("iofc", "ifco") if shape.op == "LSTM" else ("zrh", "rzh")
    for d, suffix in enumerate(["l0", "l0_reverse"][: shape.directions]):
        w, r, b = (shape.weights[name][d] for name in "WRB")
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        for name, value in zip(names, (w, r, *np.split(b, 2)), strict=True):
            converted = torch.from_numpy(ort_recurrent.convert_gates(value, *orders))
            getattr(layer, f"{name}_{suffix}").copy_(converted)
    x, *states = (torch.from_numpy(value) for value in shape.feeds.values())
    state = tuple(states) if shape.op == "LSTM" else states[0]

    def call() -> Sequence[Any]:
        final = layer(x, state)[1]
        # Only the final states have ONNX's layout; a copy of Y would be unfair to PyTorch.
        return [None, *(final if shape.op == "LSTM" else [final])]

    return call

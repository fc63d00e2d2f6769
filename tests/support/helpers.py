"""Building small models, running them, and comparing results."""

import ctypes
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper

import ort_recurrent
from ort_recurrent.base.signatures import INPUTS

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
STANDARD_INPUTS = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P"]
CELLS = [("LSTM", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("RNN", {})]
BOUNDED = ["Tanh", "Sigmoid", "Softsign", "HardSigmoid", "ScaledTanh"]
TOLERANCE = {np.dtype(np.float16): 2e-3, np.dtype(ml_dtypes.bfloat16): 2e-2}

SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the folder ../shared")

ort.set_default_logger_severity(4)


def declare(name, dtype=np.float32, shape=None):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def make_model(nodes, inputs, outputs, constants=None, opset=17, **kwargs):
    initializers = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    opsets = [helper.make_opsetid("", opset)]
    opsets += [helper.make_opsetid(d, 1) for d in sorted({node.domain for node in nodes} - {""})]
    graph = helper.make_graph(nodes, "graph", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **kwargs)


def one_node_model(op, names, tensors, outputs, fed, domain="", **attributes):
    """Return a model of one node named "cell", and its feeds: the tensors listed in ``fed``."""
    listed = [name if name in tensors else "" for name in names]
    while not listed[-1]:
        listed.pop()
    node = helper.make_node(op, listed, outputs, "cell", domain=domain, **attributes)
    feeds = {name: value for name, value in tensors.items() if name in fed}
    model = make_model(
        [node],
        [declare(name, value.dtype) for name, value in feeds.items()],
        [declare(name, tensors["X"].dtype) for name in outputs if name],
        {name: value for name, value in tensors.items() if name not in fed},
        opset=22,
    )
    return model, feeds


def standard_model(
    op, tensors, fed=("X", "sequence_lens", "initial_h", "initial_c"), outputs=None, **attributes
):
    outputs = outputs or ["Y", "Y_h", "Y_c"][: 3 if op == "LSTM" else 2]
    return one_node_model(op, STANDARD_INPUTS, tensors, outputs, fed, **attributes)


def random_tensors(
    rng, op, steps, rows, inputs, hidden, directions=1, optional=("B",), dtype=np.float32
):
    """Return a standard node's tensors, scaled so that states neither die out nor blow up."""
    width = GATES[op] * hidden
    shapes = {
        "X": ((steps, rows, inputs), 1),
        "W": ((directions, width, inputs), max(inputs, 1) ** -0.5),
        "R": ((directions, width, hidden), 0.5 * hidden**-0.5),
        "B": ((directions, 2 * width), 0.3),
        "initial_h": ((directions, rows, hidden), 0.5),
        "initial_c": ((directions, rows, hidden), 0.5),
        "P": ((directions, 3 * hidden), 0.3),
    }
    wanted = {"X", "W", "R", *optional} - (set() if op == "LSTM" else {"initial_c", "P"})
    tensors = {
        name: (rng.normal(size=shape) * scale).astype(dtype)
        for name, (shape, scale) in shapes.items()
        if name in wanted
    }
    if "sequence_lens" in optional:
        tensors["sequence_lens"] = rng.integers(0, steps + 1, rows).astype(np.int32)
    return tensors


def random_case(seed):
    """Return an op, its tensors and its attributes."""
    rng = np.random.default_rng(seed)
    op, attributes = CELLS[seed % 4][0], dict(CELLS[seed % 4][1])
    attributes["direction"] = str(rng.choice(["forward", "reverse", "bidirectional", "Reverse"]))
    directions = 2 if attributes["direction"] == "bidirectional" else 1
    hidden = int(rng.choice([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 33, 56, 100, 134]))
    sizes = (
        rng.choice([0, 1, 2, 3, 9, 40]),
        rng.choice([0, 1, 1, 2, 3, 5, 7, 13]),
        rng.choice([1, 3, 16, 37]),
    )
    optional = [name for name in STANDARD_INPUTS[3:] if rng.random() < 0.5]
    dtype = rng.choice([np.float32] * 5 + [np.float64, np.float16, ml_dtypes.bfloat16])
    tensors = random_tensors(rng, op, *sizes, hidden, directions, optional, dtype)
    if rng.random() < 0.7:
        attributes["hidden_size"] = hidden
    if rng.random() < 0.25:
        attributes["clip"] = 0.75
    if op == "LSTM" and rng.random() < 0.25:
        attributes["input_forget"] = 1
    if rng.random() < 0.3:
        count = directions * max(1, GATES[op] - 1)
        attributes["activations"] = [str(name) for name in rng.choice(BOUNDED, count)]
        attributes["activation_alpha"] = [0.5, 0.25]
        attributes["activation_beta"] = [0.75]
    if rng.random() < 0.3:
        attributes["layout"] = 1
        for name in tensors.keys() & {"X", "initial_h", "initial_c"}:
            tensors[name] = np.ascontiguousarray(tensors[name].swapaxes(0, 1))
    return op, tensors, attributes


def own_model(op, tensors, fed=("X",), **attributes):
    outputs = ["Y", "Ho", "Co"][op.endswith("Cell") : 2 + op.startswith("LSTM")]
    return one_node_model(op, INPUTS[op], tensors, outputs, fed, "ort_recurrent", **attributes)


def options(threads=1):
    made = ort.SessionOptions()
    made.intra_op_num_threads = threads
    return made


def stock(model, threads=1):
    return ort.InferenceSession(serialized(model), options(threads))


def enabled(model, threads=1):
    return ort.InferenceSession(serialized(model), ort_recurrent.enable(options(threads)))


def rewritten(model):
    return ort_recurrent.InferenceSession(model, options())


def serialized(model):
    return model if isinstance(model, str | Path | bytes) else model.SerializeToString()


def run(session, feeds):
    """Like ``session.run``, but for bfloat16 too, which ORT does not convert."""
    if not any(value.dtype == ml_dtypes.bfloat16 for value in feeds.values()):
        return session.run(None, feeds)
    values = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
            value, helper.np_dtype_to_tensor_dtype(value.dtype)
        )
        for name, value in feeds.items()
    }
    return [bfloat16_array(value) for value in session.run_with_ort_values(None, values)]


def bfloat16_array(value):
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def assert_close(actual, expected, tolerance=None):
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected, strict=True):
        limit = tolerance or TOLERANCE.get(got.dtype, 2e-5)
        assert got.shape == want.shape
        np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), limit, limit)


def assert_identical(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def own_tensors(op, tensors, attributes):
    """Return a standard node's tensors as our sequence ops take them by default."""

    def fico(array):
        blocks = np.split(array, GATES[op], 1)
        return np.concatenate([blocks[i] for i in (2, 0, 3, 1)], 1) if op == "LSTM" else array

    renamed = {"initial_h": "H0", "initial_c": "C0", "X": "X"}
    own = {renamed[k]: v.swapaxes(0, 1).copy() for k, v in tensors.items() if k in renamed}
    own |= {"W": fico(tensors["W"]), "R": fico(tensors["R"])}
    own |= {
        new: tensors[old]
        for old, new in [("sequence_lens", "lengths"), ("P", "P")]
        if old in tensors
    }
    if "B" in tensors:
        wb, rb = np.split(tensors["B"].astype(np.result_type(tensors["B"], np.float32)), 2, 1)
        own["B"] = fico(wb + rb)
        if attributes.get("linear_before_reset"):
            n = 2 * tensors["R"].shape[2]
            own["B"] = np.concatenate([own["B"][:, :n], wb[:, n:], rb[:, n:]], 1)
    return own


def own_outputs(outputs):
    """Return a standard node's outputs in our sequence ops' default layouts."""
    return [outputs[0].transpose(2, 1, 0, 3), *(state.swapaxes(0, 1) for state in outputs[1:])]


def resident_bytes(kind="RssAnon"):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[kind].split()[0]) * 1024


def shared_cases(kind="*"):
    return sorted(path.parent for path in SHARED.glob(f"cases/{kind}/*/model.onnx"))


def load_arrays(path):
    """Read an .npz file. NumPy saves bfloat16 as plain pairs of bytes."""
    with np.load(path) as file:
        return {
            k: v.view(ml_dtypes.bfloat16) if v.dtype.kind == "V" else v for k, v in file.items()
        }


def check_case(folder, open_session, tolerance=None):
    """Check a folder's model.onnx on its inputs.npz against its outputs.npz or error.txt."""
    feeds = load_arrays(folder / "inputs.npz")
    if (folder / "error.txt").exists():
        with pytest.raises(Exception, match=(folder / "error.txt").read_text().strip()):
            run(open_session(folder / "model.onnx"), feeds)
        return
    session, expected = open_session(folder / "model.onnx"), load_arrays(folder / "outputs.npz")
    wanted = [expected[output.name] for output in session.get_outputs()]
    tolerance = 2e-3 if folder.name.startswith("fp16") else tolerance
    assert_close(run(session, feeds), wanted, tolerance)


measures_memory = pytest.mark.skipif(
    sys.platform != "linux" or SANITIZED, reason="needs /proc and the usual allocator"
)


def assert_same(actual, expected, tolerance=0):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, strict=True)

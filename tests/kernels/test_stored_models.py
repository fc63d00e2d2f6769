"""Models that a release wrote must open in every later one, and damaged ones must not crash it."""

import copy
import multiprocessing
import re
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import ort_recurrent
from graphs import ops_in
from helpers import ROOT, SANITIZED, enabled
from ort_recurrent.base.precision import WEIGHT_TYPES
from ort_recurrent.base.signatures import FORMAT_VERSION, INPUTS, PROGRAM_ATTRIBUTES, PROGRAM_OPS
from stored_models import STORED, check_stored, stored_arrays

ODD_INTEGERS = [-1, 0, 1, 2, 3, 7, -2, 100, 2**31, 2**40, -(2**40), 2**63 - 1, -(2**63)]
ODD_STRINGS = [
    b"",
    b"N",
    b"TNI",
    b"(TN)H",
    b"1111111",
    b"\xff",
    b"reverse",
    b"bidirectional",
    b"Gather",
    b"Linear",
    b"LSTMCell",
    b"Reshape",
]


def test_every_op_is_stored():
    ops = {op for path in STORED for op in ops_in(onnx.load(path))}
    assert ops >= {"TensorIterator", *(op for op in INPUTS if len(op) > 4)}


def newest_models():
    return [onnx.load(path) for path in STORED if path.parent.name == f"v{FORMAT_VERSION}"]


def test_every_documented_instruction_and_attribute_of_a_program_is_stored():
    page = (ROOT / "docs/program-format.md").read_text()
    first_cells = re.findall(r"^\| ((?:[A-Z]\w+, )*[A-Z]\w+) \|", page, re.M)
    instructions = {name for cell in first_cells for name in cell.split(", ")}
    instructions -= {"Name", "Attribute"}
    attributes = set(re.findall(r"^\| `(\w+)` \|", page, re.M))
    assert {"Floor", "Window", "AveragePool"} <= instructions and "back_edges" in attributes
    nodes = [n for model in newest_models() for n in model.graph.node if n.op_type in PROGRAM_OPS]
    stored = [attribute for node in nodes for attribute in node.attribute]
    names = {name.decode() for a in stored if a.name == "instructions" for name in a.strings}
    assert instructions - names == set()
    assert (attributes | PROGRAM_ATTRIBUTES) - {attribute.name for attribute in stored} == set()


@pytest.mark.parametrize("op", ["LSTMSequence", "GRUCell", "TensorIterator"])
def test_every_weight_type_is_stored(op):
    models = [model for model in newest_models() if op in ops_in(model)]
    tensors = [tensor for model in models for tensor in model.graph.initializer]
    types = {helper.tensor_dtype_to_np_dtype(tensor.data_type).name for tensor in tensors}
    assert types >= set(WEIGHT_TYPES)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
@pytest.mark.parametrize("open_session", [enabled, ort_recurrent.InferenceSession])
def test_a_stored_model_gives_its_stored_outputs(path, open_session):
    check_stored(path, lambda feeds: open_session(path).run(None, feeds))


def damaged_array(rng, array):
    shape = list(array.shape)
    if shape and rng.random() < 0.6:
        shape[rng.integers(len(shape))] = rng.choice([0, 1, 2, 9, 64])
    else:
        shape = [shape[1:], [1, *shape], shape[::-1], shape][rng.integers(4)]
    dtype = (
        array.dtype
        if rng.random() < 0.8
        else rng.choice(["float64", "int8", "int64", "bool", "uint16"])
    )
    return np.resize(array.astype(np.float32) * rng.choice([1, -9, 99]), shape).astype(dtype)


def damage(rng, model, feeds):
    """Change one attribute, input or weight of one of our nodes."""

    def pick(options):
        return options[rng.integers(len(options))]

    node, what = pick([node for node in model.graph.node if node.domain]), rng.integers(8)
    if what == 0:
        name = pick(list(feeds))
        feeds[name] = damaged_array(rng, feeds[name])
        port = next(port for port in model.graph.input if port.name == name)
        port.type.CopyFrom(
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(feeds[name].dtype), None)
        )
    elif what <= 2 and model.graph.initializer:
        tensor = pick(model.graph.initializer)
        tensor.CopyFrom(
            numpy_helper.from_array(damaged_array(rng, numpy_helper.to_array(tensor)), tensor.name)
        )
    elif what == 3:
        node.input[rng.integers(len(node.input))] = pick(["", *node.input])
    elif what == 4 and rng.random() < 0.5:
        del pick([node.attribute, node.input, node.output])[-1]
    elif what == 4:
        pick(model.graph.output).type.CopyFrom(
            helper.make_tensor_type_proto(pick([1, 2, 10, 11]), None)
        )
    else:
        attribute = pick(node.attribute)
        for values, odd in (
            (attribute.ints, ODD_INTEGERS),
            (attribute.strings, ODD_STRINGS),
            (attribute.floats, [np.nan]),
        ):
            if values:
                values[rng.integers(len(values))] = pick(odd)
                return
        attribute.CopyFrom(
            helper.make_attribute(attribute.name, pick([*ODD_INTEGERS, *ODD_STRINGS * 2, 0.5, [1]]))
        )


def try_damaged_models(seeds):
    """Return how many gave a result. Limits turn a runaway into an error or a dead worker."""
    if not SANITIZED:
        resource.setrlimit(resource.RLIMIT_AS, (6 << 30, 6 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (600, 600))
    originals, results = [(onnx.load(path), stored_arrays(path)[0]) for path in STORED], 0
    for seed in seeds:
        model, feeds = copy.deepcopy(originals[seed % len(originals)])
        with np.errstate(all="ignore"):
            damage(np.random.default_rng(seed), model, feeds)
        try:
            (ort_recurrent.InferenceSession if seed % 5 == 0 else enabled)(model).run(None, feeds)
            results += 1
        except Exception:
            pass
    return results


def test_a_thousand_damaged_models_each_give_an_error_or_a_result():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = pool.submit(try_damaged_models, range(1000)).result()
    assert 20 < results < 500

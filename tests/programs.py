"""Writing and running TensorIterator programs by hand."""

import numpy as np
from onnx import helper

from helpers import declare, enabled, make_model


def program(*instructions):
    """Each instruction is (name, operands) or (name, operands, integers)."""
    padded = [(*each, [])[:3] for each in instructions]
    return {
        "instructions": [name for name, _, _ in padded],
        "operands": [n for _, operands, _ in padded for n in (len(operands), *operands)],
        "integers": [n for _, _, integers in padded for n in (len(integers), *integers)],
        "floats": [0.0] * (2 * len(padded)),
    }


def run_iterator(inputs, outputs, constants=(), threads=1, **attributes):
    names = [f"i{i}" for i in range(len(inputs))]
    arrays = dict(zip(names, inputs, strict=True))
    fixed = {names[i]: arrays.pop(names[i]) for i in constants}
    results = [f"o{i}" for i in range(outputs)]
    attributes = {name: value for name, value in attributes.items() if value != []}
    op = "TypedTensorIterator" if "output_types" in attributes else "TensorIterator"
    node = helper.make_node(op, names, results, "iterator", domain="ort_recurrent", **attributes)
    types = map(helper.tensor_dtype_to_np_dtype, attributes.get("output_types", [1] * outputs))
    declared = [declare(name, value.dtype) for name, value in arrays.items()]
    return enabled(
        make_model([node], declared, list(map(declare, results, types)), fixed), threads
    ).run(None, arrays)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)

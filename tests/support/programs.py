"""Writing and running TensorIterator programs by hand."""

import numpy as np
import onnx_ir as ir
from onnx import helper

from helpers import declare, enabled, make_model
from ort_recurrent.compiler.program.encoding import encode, op_type


def program(*instructions):
    """Each instruction is (name, operands) or (name, operands, integers)."""
    padded = [(*each, [])[:3] for each in instructions]
    return {
        "instructions": [name for name, _, _ in padded],
        "operands": [n for _, operands, _ in padded for n in (len(operands), *operands)],
        "integers": [n for _, _, integers in padded for n in (len(integers), *integers)],
        "floats": [0.0] * (2 * len(padded)),
    }


def iterator_model(inputs, outputs, constants=(), **attributes):
    """Return a model that is one node with these attributes, and its feeds."""
    names = [f"i{i}" for i in range(len(inputs))]
    arrays = dict(zip(names, inputs, strict=True))
    fixed = {names[i]: arrays.pop(names[i]) for i in constants}
    results = [f"o{i}" for i in range(outputs)]
    attributes = {name: value for name, value in attributes.items() if value != []}
    op = "TypedTensorIterator" if "output_types" in attributes else "TensorIterator"
    node = helper.make_node(op, names, results, "iterator", domain="ort_recurrent", **attributes)
    types = map(helper.tensor_dtype_to_np_dtype, attributes.get("output_types", [1] * outputs))
    declared = [declare(name, value.dtype) for name, value in arrays.items()]
    return make_model([node], declared, list(map(declare, results, types)), fixed), arrays


def run_iterator(inputs, outputs, constants=(), threads=1, **attributes):
    model, feeds = iterator_model(inputs, outputs, constants, **attributes)
    return enabled(model, threads).run(None, feeds)


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def model_of(program, feeds):
    """Return a model that is one typed program, and those of the feeds that it reads."""
    sources, attributes = encode(program)
    names = [each.name if isinstance(each, ir.Value) else f"c{i}" for i, each in enumerate(sources)]
    constants = {name: each for name, each in zip(names, sources, strict=True) if name not in feeds}
    feeds = {name: feeds[name] for name in names if name in feeds}
    outputs = [declare(f"y{i}", port.tensor_type.numpy()) for i, port in enumerate(program.outputs)]
    node = helper.make_node(
        op_type(program), names, [y.name for y in outputs], domain="ort_recurrent", **attributes
    )
    inputs = [declare(name, array.dtype) for name, array in feeds.items()]
    return make_model([node], inputs, outputs, constants), feeds


def execute(program, feeds, threads=1):
    """Run a typed program on the op."""
    model, feeds = model_of(program, feeds)
    session = enabled(model, threads)
    results = session.run(None, feeds)
    # The second run finds the plan, and the scratch memory, that the first has left.
    for first, second in zip(results, session.run(None, feeds), strict=True):
        np.testing.assert_array_equal(first, second)
    return results

"""Generates the inputs that the user did not give, trying sizes until the model accepts them."""

import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.cli.checking.frames import has_values
from ort_recurrent.compiler.graph.model_files import graphs_in
from ort_recurrent.runtime.streams.model import Arrays, dtype_of, input_ports

_HINT = "supply inputs with --inputs FILE.npz, or size the free axes with --dim NAME=SIZE"

_USUALLY_ONE = re.compile(r"batch|channel|^[nb]$", re.IGNORECASE)
_SHORT_SEQUENCE = 16
# A frame of audio, a second of it, one step, and then other sizes that frames often have.
_OTHER_SIZES = (512, 16000, 1, 256, 128, 64, 32, 1024, 2048, 4096, 80, 160, 320, 480, 960)
_MAX_GENERATED_ELEMENTS = 1 << 27
_MAX_ATTEMPTS = 500
_MAX_INTEGER_CHOICES = 8

Shapes = dict[str, list[int]]
_COMPARISONS = ("Equal", "GreaterOrEqual", "LessOrEqual", "Greater", "Less")
_KEEP_THE_VALUE = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def _free_axes(port: ort.NodeArg) -> dict[int, str]:
    """Return each free axis's name, or INPUT:AXIS if it has none."""
    return {
        axis: dim or f"{port.name}:{axis}"
        for axis, dim in enumerate(port.shape)
        if not isinstance(dim, int)
    }


def _known_sizes(
    ports: Mapping[str, ort.NodeArg], given: Arrays, dims: Sequence[tuple[str, int]]
) -> dict[str, int]:
    names, sizes = set(), {}
    for port in ports.values():
        for axis, name in _free_axes(port).items():
            names |= {name, f"{port.name}:{axis}"}
            if port.name in given and axis < given[port.name].ndim:
                sizes[name] = given[port.name].shape[axis]
    for name, _ in dims:
        if name not in names:
            raise ValueError(f"--dim names {name!r}, but the free axes are {sorted(names)}")
    return sizes | dict(dims)


def _shape(port: ort.NodeArg, sizes: Mapping[str, int]) -> list[int]:
    shape = list(port.shape)
    for axis, name in _free_axes(port).items():
        shape[axis] = sizes.get(f"{port.name}:{axis}", sizes.get(name, 1))
    return shape


def _shapes_to_try(ports: Sequence[ort.NodeArg], known: Mapping[str, int]) -> Iterator[Shapes]:
    """Yield shapes with each trial size on all free axes, and on each alone with 1 on the rest."""
    names = [name for port in ports for name in reversed(_free_axes(port).values())]
    open_axes = [name for name in dict.fromkeys(names) if name not in known]
    open_axes = [name for name in open_axes if ":" in name or not _USUALLY_ONE.search(name)]
    alone = [[name] for name in open_axes]
    tried = []
    for size in (_SHORT_SEQUENCE, *known.values(), *_OTHER_SIZES):
        # A large size on every axis would make a large batch, so that comes last.
        for axes in [open_axes, *alone] if size <= _SHORT_SEQUENCE else [*alone, open_axes]:
            sizes = dict.fromkeys(axes, size) | dict(known)
            shapes = {port.name: _shape(port, sizes) for port in ports}
            if shapes not in tried:
                tried.append(shapes)
                yield shapes


def _integers_to_try(
    ports: Sequence[ort.NodeArg], compared: Mapping[str, Sequence[int]]
) -> list[dict[str, int]]:
    """Return values for the single integers that select what the model does."""
    choices = {}
    for port in ports:
        if dtype_of(port).kind in "iu" and all(dim == 1 for dim in port.shape):
            # A comparison with 0 or 1 is a guard, and one with a huge number stands for no limit.
            largest = min(np.iinfo(dtype_of(port)).max, 1 << 20)
            if values := [n for n in compared.get(port.name, ()) if 1 < n <= largest]:
                choices[port.name] = [*dict.fromkeys(values), 1]
    combinations = itertools.islice(itertools.product(*choices.values()), _MAX_INTEGER_CHOICES)
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def _generate(port: ort.NodeArg, shape: list[int], integer: int, seed: int) -> Any:
    if math.prod(shape) > _MAX_GENERATED_ELEMENTS:
        raise ValueError(f"input {port.name!r}, of shape {shape}, is too large to generate")
    dtype, rng = dtype_of(port), np.random.default_rng(seed)
    if dtype.kind in "iu":
        return np.full(shape, integer, dtype)
    if dtype.kind == "f":
        return np.asarray(rng.normal(0, 0.5, shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.8)
    return np.full(shape, "a", dtype)


def _with_full_lengths(
    session: ort.InferenceSession, feeds: Arrays, settled: Collection[str]
) -> Arrays:
    """Raise each integer that may be a sequence length to the largest axis size that still runs.

    A generated length of 1 would test only one step.
    """
    sizes = {size for value in feeds.values() if value.ndim > 1 for size in value.shape} - {0, 1}
    for name, value in feeds.items():
        has_one_for_each_row = value.size <= max(value.shape[:1] or [1])
        if name in settled or value.dtype.kind not in "iu" or not has_one_for_each_row:
            continue
        for size in sorted(sizes, reverse=True):
            with ignoring(Exception):
                longer = feeds | {name: np.full_like(value, size)}
                session.run(None, longer)
                feeds = longer
                break
    return feeds


def working_inputs(
    session: ort.InferenceSession,
    given: Arrays,
    dims: Sequence[tuple[str, int]],
    compared: Mapping[str, Sequence[int]],
) -> Arrays:
    """Return the given inputs with generated ones for the rest, such that the session runs.

    ``compared`` has the constants that the model compares each input with.
    """
    ports = input_ports(session)
    known = _known_sizes(ports, given, dims)
    missing = [port for port in session.get_inputs() if port.name not in given]
    attempts = (
        (integers, shapes)
        for integers in _integers_to_try(missing, compared)
        for shapes in _shapes_to_try(missing, known)
    )
    first_failure = None
    for integers, shapes in itertools.islice(attempts, _MAX_ATTEMPTS):
        try:
            # An integer of 1 is valid as an index and as a length.
            made = {
                port.name: _generate(port, shapes[port.name], integers.get(port.name, 1), seed)
                for seed, port in enumerate(missing)
            }
            outputs = session.run(None, given | made)
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            first_failure = first_failure or error
            continue
        if not has_values(outputs):  # the model may take a logarithm or a root
            made |= {k: np.asarray(abs(v)) for k, v in made.items() if v.dtype.kind == "f"}
        feeds = given | made
        in_order = {name: feeds[name] for name in ports if name in feeds}
        return _with_full_lengths(session, in_order, [*given, *integers])
    raise ValueError(f"no inputs were found that it accepts; {_HINT}. The cause: {first_failure}")


def _numbers(tensor: onnx.TensorProto) -> list[int]:
    """Return the tensor's value if it is one whole number."""
    if math.prod(tensor.dims) != 1 or tensor.data_type == onnx.TensorProto.STRING:
        return []
    value = onnx.numpy_helper.to_array(tensor).item()
    is_whole = isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    return [int(value)] if is_whole else []


def compared_constants(model: onnx.ModelProto) -> dict[str, list[int]]:
    """Return the integers that each input is compared with. As mere hints, they ignore scopes."""
    graphs = list(graphs_in(model.graph))
    constants = {tensor.name: _numbers(tensor) for graph in graphs for tensor in graph.initializer}
    origins = {port.name: port.name for port in model.graph.input}
    found: dict[str, list[int]] = {}
    for node in (node for graph in graphs for node in graph.node if node.output):
        if node.op_type == "Constant":
            for attribute in node.attribute:
                if attribute.name == "value":
                    constants[node.output[0]] = _numbers(attribute.t)
                elif attribute.name == "value_int":
                    constants[node.output[0]] = [attribute.i]
        elif node.op_type in _KEEP_THE_VALUE and node.input:
            constants[node.output[0]] = constants.get(node.input[0], [])
            if node.input[0] in origins:
                origins[node.output[0]] = origins[node.input[0]]
        elif node.op_type in _COMPARISONS and len(node.input) == 2:
            for value, other in (node.input, reversed(node.input)):
                if value in origins:
                    found.setdefault(origins[value], []).extend(constants.get(other, []))
    return found

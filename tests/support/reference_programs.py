"""What a typed program means, in NumPy and float64: the yardstick for passes and the executor.

It follows docs/program-format.md, and derives no shape from the package.
"""

import functools
import itertools
import math

import numpy as np

from ort_recurrent.compiler.program.ports import ConcatenatedOutput, StateOutput
from ort_recurrent.compiler.program.registers import BOOL, INT64
from reference_resampling import grid_sample, resize


def widened(array, kind):
    if kind == INT64:
        return np.asarray(array).astype(np.int64)
    return np.asarray(array != 0 if kind == BOOL else array).astype(np.float64)


def interpret(program, feeds):
    """Return the outputs, given an array for the name of each input's source."""

    def tensor(register):
        source = register.source
        return widened(
            source if isinstance(source, np.ndarray) else feeds[source.name], register.type
        )

    return _run(program, {register: tensor(register) for register in program.inputs()})


def _run(program, inputs):
    walks = [_parts(port, inputs[port.register]) for port in program.sliced_inputs]
    history = []
    count = inputs[program.step_count].item() if program.step_count else 1
    for parts in zip(*walks, strict=True) if walks else itertools.repeat((), max(count, 0)):
        sliced = {port.register: x for port, x in zip(program.sliced_inputs, parts, strict=True)}
        with np.errstate(all="ignore"):
            values = _step(program, inputs | sliced, is_first=not history)
        inputs |= {edge.state: values[edge.next] for edge in program.back_edges}
        history.append(values)
        if program.continue_while and not values[program.continue_while].item():
            break

    def output(port):
        if isinstance(port, StateOutput):
            return inputs[port.register]
        if not isinstance(port, ConcatenatedOutput):
            return history[-1][port.register]
        steps = [values[port.register] for values in history][:: port.stride]
        return (np.stack if port.adds_axis else np.concatenate)(steps, port.axis)

    return [output(port) for port in program.outputs]


def _parts(port, whole):
    length = whole.shape[port.axis]
    start, end = (bound + length if bound < 0 else bound for bound in (port.start, port.end))
    if port.stride > 0:
        firsts = range(start, end - port.part_size + 2, port.stride)
    else:
        firsts = range(start - port.part_size + 1, end - 1, port.stride)
    parts = [whole.take(range(first, first + port.part_size), port.axis) for first in firsts]
    return parts if port.keeps_axis else [part.squeeze(port.axis) for part in parts]


def _step(program, values, is_first):
    for instruction in program.instructions:
        operands = [each and values[each] for each in instruction.operands]
        if instruction.operation.name == "FirstStep":
            operands.append(is_first)
        results = evaluate(instruction.operation, operands)
        values.update(zip(instruction.results, results, strict=True))
    return values


def evaluate(op, operands):
    """Return an operation's results. A bool is the float 0 or 1."""
    kind = type(op).__name__
    results = _RULES[kind](op, *operands)
    arrays = map(np.asarray, results if isinstance(results, list | tuple) else [results])
    return [array.astype(np.float64) if array.dtype == bool else array for array in arrays]


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _divide(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype == np.int64 else a / b


FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Floor", "Ceil", "Round", "Reciprocal")},
    **{name: getattr(np, name.lower()) for name in ("Sqrt", "Exp", "Log", "Sin", "Cos", "Tanh")},
    **{name: getattr(np, name.lower()) for name in ("IsNaN", "Abs", "Sign", "Add", "FMod", "Mod")},
    **{name: getattr(np, name.lower()) for name in ("Less", "Greater", "Equal", "Where")},
    **{name: getattr(np, f"logical_{name.lower()}") for name in ("And", "Or", "Xor", "Not")},
    "Erf": np.vectorize(math.erf, otypes=[float]),
    "Atan": np.arctan,
    "IsNonzero": lambda x: x != 0,
    "Sigmoid": _sigmoid,
    "Relu": lambda x: np.maximum(x, 0),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Neg": np.negative,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Min": np.minimum,
    "Max": np.maximum,
    "FloorDiv": np.floor_divide,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "LogAddExp": np.logaddexp,
    "Silu": lambda x: x / (1 + np.exp(-x)),
    "PRelu": lambda x, slope: np.where(x >= 0, x, slope * x),
    "Pow": np.power,
    "MulAdd": lambda a, b, c: a * b + c,
    "Clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
WITH_PARAMETERS = {
    "LeakyRelu": lambda x, alpha, beta: np.where(x >= 0, x, alpha * x),
    "Elu": lambda x, alpha, beta: np.where(x >= 0, x, alpha * np.expm1(x)),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "Affine": lambda x, alpha, beta: alpha * x + beta,
}
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceMean": np.mean,
    "ReduceSumSquare": lambda x, **where: np.sum(x * x, **where),
}


def _quantize(x, scale, zero, lowest, highest):
    steps = np.float32(x) / np.float32(scale)
    return np.round(np.minimum(np.fmax(steps, lowest - zero), highest - zero))


def _quantization_scale(low, high, steps, _):
    distance = np.maximum(high, 0) - np.minimum(low, 0)
    return np.where(distance == 0, 1, distance / steps)


QUANTIZING = {"Quantize": _quantize, "QuantizationScale": _quantization_scale}


def _elementwise(op, *operands):
    if function := (WITH_PARAMETERS | QUANTIZING).get(op.name):
        return function(*operands, op.alpha, op.beta)
    return FUNCTIONS[op.name](*operands)


def _cast(op, x):
    if op.to == 10:
        return widened(x.astype(np.float32).astype(np.float16).astype(np.float32), 1)
    if op.to == 6:
        return x.astype(np.int64).astype(np.int32).astype(np.int64)
    return widened(x.astype(np.float32) if x.dtype == np.int64 and op.to == 1 else x, op.to)


def _slice(op, x, start=None, end=None):
    start, end = (op.start, op.end) if start is None else (start.item(), end.item())
    size = x.shape[op.axis]
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if op.step > 0:
        start, end = min(max(start, 0), size), min(max(end, 0), size)
    else:
        start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
    return x.take(np.array(range(start, end, op.step), int), op.axis)


def _sizes(op, operands):
    sizes = []
    for first, second in op.sizes:
        if first >= -1:
            sizes.append(second if first == -1 else operands[first].shape[second])
            continue
        for size in operands[second].flat:
            sizes.append(operands[0].shape[len(sizes)] if first == -3 and size == 0 else size)
    return tuple(sizes)


def _expand(op, *operands):
    x = operands[0]
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, _sizes(op, operands)))


def _pad(op, x, fill=None):
    widths = [(0, 0)] * x.ndim
    for axis, before, after in op.borders:
        x = x.take(np.arange(max(-before, 0), x.shape[axis] + min(after, 0)), axis)
        widths[axis] = max(before, 0), max(after, 0)
    if op.mode == 0:
        return np.pad(x, widths, constant_values=0 if fill is None else fill.item())
    return np.pad(x, widths, op.mode.name.lower())


def _window(op, x):
    reach = (op.size - 1) * op.dilation
    starts = np.arange(0, x.shape[op.axis] - reach, op.stride)
    picked = x.take(starts[:, None] + op.dilation * np.arange(op.size), op.axis)
    return np.moveaxis(picked, op.axis % x.ndim + 1, -1)


def _layer_norm(op, x, scale=None, bias=None):
    centred = x - x.mean(op.axes, keepdims=True)
    y = centred / np.sqrt((centred**2).mean(op.axes, keepdims=True) + op.epsilon)
    return y * (1 if scale is None else scale) + (0 if bias is None else bias)


def _log_softmax(op, x):
    lowered = x - x.max(op.axes, keepdims=True, initial=-np.inf)
    return lowered - np.log(np.exp(lowered).sum(op.axes, keepdims=True))


def _linear(op, x, weights, bias=0):
    return np.einsum("...i,oi->...o", x, weights) + bias


def _borders(op, x, kernel):
    """Return the padding before and after each swept axis."""
    if op.padding == 0:
        return [(sweep.before, sweep.after) for sweep in op.sweeps]
    borders = []
    for sweep, length, size in zip(op.sweeps, x.shape[2:], kernel, strict=True):
        last_start = (length - 1) // sweep.stride * sweep.stride
        total = max(last_start + (size - 1) * sweep.dilation + 1 - length, 0)
        borders.append((total // 2, total - total // 2)[:: 1 if op.padding == 1 else -1])
    return borders


def _taps(sweeps, kernel, padded_shape):
    """Yield each tap, with the index of all that it meets in the padded input."""
    for tap in itertools.product(*map(range, kernel)):
        axes = zip(sweeps, kernel, padded_shape[2:], tap, strict=True)
        met = [
            slice(k * s.dilation, length - (size - 1 - k) * s.dilation, s.stride)
            for s, size, length, k in axes
        ]
        yield tap, (..., *met)


def _channel_bias(y, bias):
    return y if bias is None else y + bias.reshape(-1, *[1] * (y.ndim - 2))


def _grouped_product(x, weights, groups, equation):
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, *x.shape[2:])
    y = np.einsum(equation, grouped, weights.reshape(groups, -1, weights.shape[1]))
    return y.reshape(len(x), groups * y.shape[2], *x.shape[2:])


def _conv(op, x, weights, bias=None):
    kernel = weights.shape[2:]
    x = np.pad(x, [(0, 0), (0, 0), *_borders(op, x, kernel)])
    y = sum(
        _grouped_product(x[met], weights[..., *tap], op.groups, "ngi...,goi->ngo...")
        for tap, met in _taps(op.sweeps, kernel, x.shape)
    )
    return _channel_bias(y, bias)


def _conv_transpose(op, x, weights, bias=None):
    kernel = weights.shape[2:]
    axes = zip(op.sweeps, x.shape[2:], kernel, strict=True)
    lengths = [(n - 1) * s.stride + (size - 1) * s.dilation + 1 for s, n, size in axes]
    y = np.zeros((len(x), weights.shape[1] * op.groups, *lengths))
    for tap, met in _taps(op.sweeps, kernel, y.shape):
        y[met] += _grouped_product(x, weights[..., *tap], op.groups, "ngi...,gio->ngo...")
    y = np.pad(y, [(0, 0), (0, 0), *((max(-s.before, 0), max(-s.after, 0)) for s in op.sweeps)])
    for axis, sweep in enumerate(op.sweeps, start=2):
        y = y.take(np.arange(max(sweep.before, 0), y.shape[axis] - max(sweep.after, 0)), axis)
    return _channel_bias(y, bias)


def _pool(op, x):
    borders, overhangs = _borders(op, x, op.sizes), []
    for sweep, n, size, (before, after) in zip(
        op.sweeps, x.shape[2:], op.sizes, borders, strict=True
    ):
        span = n + before + after - (size - 1) * sweep.dilation - 1
        extra = -span % sweep.stride if op.ceil_mode else 0
        overhangs.append((0, extra if span + extra < n + before else 0))

    def windows(array, on_padding, beyond):
        array = np.pad(array, [(0, 0), (0, 0), *borders], constant_values=on_padding)
        array = np.pad(array, [(0, 0), (0, 0), *overhangs], constant_values=beyond)
        return [array[met] for _, met in _taps(op.sweeps, op.sizes, array.shape)]

    if op.name == "MaxPool":
        return functools.reduce(np.maximum, windows(x, -np.inf, -np.inf))
    counted = windows(np.ones_like(x), int(op.divisor > 0), int(op.divisor == 2))
    return sum(windows(x, 0, 0)) / sum(counted)


def _cell(kind, x, states, w, r, bias):
    h = states[0]
    if kind == "RNN":
        return [np.tanh(x @ w.T + h @ r.T + bias)]
    if kind == "LSTM":
        f, i, c, o = np.split(x @ w.T + h @ r.T + bias, 4, axis=-1)
        c = _sigmoid(f) * states[1] + _sigmoid(i) * np.tanh(c)
        return [_sigmoid(o) * np.tanh(c), c]
    (xz, xr, xh), (rz, rr, rh) = np.split(x @ w.T + bias, 3, axis=-1), np.split(r, 3)
    z, reset = _sigmoid(xz + h @ rz.T), _sigmoid(xr + h @ rr.T)
    return [(1 - z) * np.tanh(xh + (reset * h) @ rh.T) + z * h]


def _recurrent(op, x, *operands):
    """Only the default attributes, with initial states and a bias."""
    assert {name for name, _ in op.attributes} <= {"hidden_size"}
    kind = op.name.removesuffix("Cell").removesuffix("Sequence")
    *states, w, r, bias = (each for each in operands if each is not None)
    if op.name.endswith("Cell"):
        return _cell(kind, x, states, w, r, bias)
    states, ys = [state[:, 0] for state in states], []
    for step in range(x.shape[1]):
        states = _cell(kind, x[:, step], states, w[0], r[0], bias[0])
        ys.append(states[0])
    return [np.stack(ys, 1)[:, None], *(state[:, None] for state in states)]


def _search(op, x):
    find = np.argmax if op.name == "ArgMax" else np.argmin
    if op.select_last_index:
        return x.shape[op.axis] - 1 - find(np.flip(x, op.axis), op.axis, keepdims=op.keepdims)
    return find(x, op.axis, keepdims=op.keepdims)


def _gather_elements(op, table, indices):
    where = list(np.indices(indices.shape))
    where[op.axis] = indices.astype(np.int64)
    return table[tuple(where)]


def _put(op, x, index, entry):
    changed = x.copy()
    np.moveaxis(changed, op.axis, 0)[index] = entry
    return changed


def _scatter(op, x, indices, updates):
    changed = x.copy()
    changed[tuple(np.moveaxis(indices.astype(np.int64), -1, 0))] = updates
    return changed


def _quantized_linear(op, x, scale, zero, weights, zeros=None, scales=None, bias=None):
    steps = np.clip(np.rint(np.float32(x) / np.float32(scale)), -zero, 255 - zero)
    sums = steps @ (weights - (0 if zeros is None else zeros[:, None])).T
    return sums * scale * (1 if scales is None else scales) + (0 if bias is None else bias)


def _linear_attention(op, query, key, value, state=None, decay=None, beta=None):
    heads, depth = op.state_heads, query.shape[2] // op.query_heads
    outputs = max(heads, op.query_heads)

    def by_head(packed, size, count=heads):
        split = packed.reshape(*packed.shape[:2], packed.shape[2] // size, size)
        return np.repeat(split, count // split.shape[2], axis=2)

    query, key = by_head(query, depth, outputs), by_head(key, depth)
    value = by_head(value, value.shape[2] // heads)
    if state is None:
        state = np.zeros((len(query), heads, depth, value.shape[3]))
    answers = np.zeros((*query.shape[:3], value.shape[3]))
    for t in range(query.shape[1]):
        update = value[:, t]
        if decay is not None:
            state = state * np.exp(by_head(decay, decay.shape[2] // heads)[:, t, :, :, None])
        if beta is not None:
            update = by_head(beta, 1)[:, t] * (
                update - np.einsum("bhk,bhkv->bhv", key[:, t], state)
            )
        state = state + key[:, t, :, :, None] * update[:, :, None]
        shared = np.repeat(state, outputs // heads, axis=1)
        answers[:, t] = np.einsum("bhk,bhkv->bhv", query[:, t], shared)
    return [answers.reshape(*answers.shape[:2], -1) * (op.scale or depth**-0.5), state]


def _causal_conv(op, x, weights, bias=None, state=None):
    length, history = x.shape[2], (weights.shape[2] - 1) * op.dilation
    joined = np.concatenate([np.zeros((*x.shape[:2], history)) if state is None else state, x], 2)
    starts = range(0, history + 1, op.dilation)
    y = sum(weights[:, :, k] * joined[:, :, at : at + length] for k, at in enumerate(starts))
    y = y + (0 if bias is None else bias[:, None])
    return [y / (1 + np.exp(-y)) if op.has_silu else y, joined[:, :, length:]]


def _repair_product(op, estimate, x, signs):
    is_finite = np.isfinite(x)
    repaired = (np.where(is_finite, 0, x)[..., None, :] * signs).sum(-1)
    return np.where(is_finite.all(-1, keepdims=True), estimate, repaired)


def _repair_fourier(op, estimate, x, window):
    assert np.isfinite(x).all(), "only stock ORT can say what becomes of an infinity"
    return estimate


def _loop(op, *operands):
    return _run(op.body, dict(zip(op.body.inputs(), operands, strict=True)))


_RULES = {
    "Search": _search,
    "CumSum": lambda op, x: x.cumsum(op.axis),
    "GatherElements": _gather_elements,
    "Put": _put,
    "Scatter": _scatter,
    "QuantizedLinear": _quantized_linear,
    "LinearAttention": _linear_attention,
    "CausalConv": _causal_conv,
    "GridSample": grid_sample,
    "Resize": resize,
    "RepairProduct": _repair_product,
    "RepairFourier": _repair_fourier,
    "Loop": _loop,
    "Elementwise": _elementwise,
    "Cast": _cast,
    "ShapeOf": lambda op, x: np.array(x.shape, np.int64),
    "Range": lambda op, *bounds: np.arange(*(bound.item() for bound in bounds), dtype=np.int64),
    "Slice": _slice,
    "Transpose": lambda op, x: x.transpose(op.axes),
    "Squeeze": lambda op, x: x.squeeze(op.axes),
    "Unsqueeze": lambda op, x: np.expand_dims(x, op.axes),
    "Reshape": lambda op, *operands: operands[0].reshape(_sizes(op, operands)),
    "Expand": _expand,
    "Concat": lambda op, *pieces: np.concatenate([p for p in pieces if p.size] or pieces, op.axis),
    "Pad": _pad,
    "Window": _window,
    "Gather": lambda op, table, indices: table.take(indices.astype(np.int64), op.axis),
    "FirstStep": lambda op, starts_loop, is_first: bool(starts_loop) and is_first,
    "Fail": lambda op, x: x * np.nan,  # both sides of a Choose are computed here
    "IntegerLinear": lambda op, x, weights: x @ weights.T,
    "Choose": lambda op, condition, a, b: a if condition.item() else b,
    "Reduce": lambda op, x: REDUCTIONS[op.name](x, axis=op.axes, keepdims=op.keepdims),
    "LayerNorm": _layer_norm,
    "Softmax": lambda op, x: np.exp(_log_softmax(op, x)),
    "LogSoftmax": _log_softmax,
    "MatMul": lambda op, a, b: a @ b,
    "Linear": _linear,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Pool": _pool,
    "Recurrent": _recurrent,
}

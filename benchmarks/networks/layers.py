"""The layers that the families share, as exporters write them."""

import math
from collections.abc import Sequence

from networks.builder import Builder, Value

RECTIFIER_GAIN = 1.4  # makes up for the half that an activation removes
RESIDUAL_GAIN = 0.5  # keeps a deep stack of sums from growing
END = 2**63 - 1
SLOWNESS_OF_GROUPS = 4  # of a multiply-add in a grouped convolution


def size_of(g: Builder, x: Value, axis: int) -> Value:
    """Return the size of an axis, as a vector of one."""
    return g.Unsqueeze(g.Gather(g.Shape(Value(x)), axis, axis=0), [0])


def shape_of(g: Builder, *sizes: int | Value) -> Value:
    return g.Concat(*([size] if isinstance(size, int) else size for size in sizes), axis=0)


def view(g: Builder, x: Value, kept: int, *rest: int) -> Value:
    """Reshape all but the first ``kept`` axes."""
    if g.spells_out:
        return g.Reshape(x, [0] * kept + list(rest))
    return g.Reshape(x, shape_of(g, *(size_of(g, x, axis) for axis in range(kept)), *rest))


def zeros(g: Builder, *sizes: int | Value) -> Value:
    return g.ConstantOfShape(shape_of(g, *sizes))


def split(g: Builder, x: Value, parts: int, axis: int) -> list[Value]:
    width = x.width // parts
    return [each.sized(width) for each in g.Split(x, [width] * parts, axis=axis, outputs=parts)]


def join(g: Builder, values: Sequence[Value], axis: int) -> Value:
    """Concatenate along the channels."""
    return g.Concat(*values, axis=axis).sized(sum(each.width for each in values))


def mean(g: Builder, x: Value, axes: list[int], keepdims: int = 1) -> Value:
    if g.opset >= 18:
        return g.ReduceMean(x, axes, keepdims=keepdims)
    return g.ReduceMean(x, axes=axes, keepdims=keepdims)


def hard_sigmoid(g: Builder, x: Value) -> Value:
    if g.spells_out:
        return g.Div(g.Clip(g.Add(x, 3.0), 0.0, 6.0), 6.0)
    return g.HardSigmoid(x, alpha=1 / 6, beta=0.5)


def activate(g: Builder, x: Value, kind: str) -> Value:
    """Apply an activation: one of those below, or an op with one input."""
    match kind:
        case "Relu6":
            return g.Clip(x, 0.0, 6.0)
        case "LeakyRelu":
            return g.LeakyRelu(x, alpha=0.1)
        case "Swish":
            return g.Mul(x, g.Sigmoid(x))
        case "HardSwish" if not g.has_op_of(14):
            return g.Mul(x, hard_sigmoid(g, x))
        case "Gelu" if not g.has_op_of(20):
            return g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, math.sqrt(2))), 1.0)), 0.5)
    return getattr(g, kind)(x)


def layer_norm(g: Builder, x: Value) -> Value:
    scales, bias = g.scales(x.width), g.bias(x.width)
    if g.has_op_of(17):
        return g.LayerNormalization(x, scales, bias, axis=-1)
    centred = g.Sub(x, mean(g, x, [-1]))
    deviation = g.Sqrt(g.Add(mean(g, g.Pow(centred, 2.0), [-1]), 1e-5))
    return g.Add(g.Mul(g.Div(centred, deviation), scales), bias)


def batch_norm(g: Builder, x: Value) -> Value:
    """Apply a BatchNorm, unless the exporter has folded it into the weights before it."""
    if g.folds_batch_norm:
        return x
    width = x.width
    return g.BatchNormalization(x, g.scales(width), g.bias(width), g.bias(width), g.scales(width))


def dense(g: Builder, x: Value, width: int, gain: float = 1.0, *, is_matrix: bool = False) -> Value:
    """Apply a linear layer to the last axis. For a matrix, most exporters write a Gemm."""
    g.work += x.positions * x.width * width
    if is_matrix and not g.spells_out:
        weights = g.weights(width, x.width, terms=x.width, gain=gain)
        return g.Gemm(x, weights, g.bias(width), transB=1).sized(width)
    product = g.MatMul(x, g.weights(x.width, width, terms=x.width, gain=gain)).sized(width)
    return g.Add(product, g.bias(width))


def embed(g: Builder, ids: Value, words: int, width: int) -> Value:
    return g.Gather(g.weights(words, width), ids).sized(width)


def conv(
    g: Builder,
    x: Value,
    width: int,
    kernel: Sequence[int],
    strides: Sequence[int] | None = None,
    *,
    dilation: int = 1,
    groups: int = 1,
    pads: Sequence[int] | None = None,
    gain: float = 1.0,
) -> Value:
    """Apply a convolution. By default it is padded on both sides, to keep the size."""
    strides = strides or [1] * len(kernel)
    terms, positions = x.width // groups * math.prod(kernel), x.positions / math.prod(strides)
    g.work += positions * width * terms * (SLOWNESS_OF_GROUPS if groups > 1 else 1)
    return g.Conv(
        x,
        g.weights(width, x.width // groups, *kernel, terms=terms, gain=gain),
        g.bias(width),
        kernel_shape=kernel,
        strides=strides,
        dilations=[dilation] * len(kernel),
        pads=pads or [dilation * (size // 2) for size in kernel] * 2,
        group=groups,
    ).sized(width, positions)


def conv_block(
    g: Builder,
    x: Value,
    width: int,
    kernel: Sequence[int],
    activation: str,
    strides: Sequence[int] | None = None,
    **form: int | Sequence[int],
) -> Value:
    """Apply a convolution, a BatchNorm and an activation. ``form`` is as for `conv`."""
    y = conv(g, x, width, kernel, strides, gain=RECTIFIER_GAIN, **form)
    return activate(g, batch_norm(g, y), activation)


def conv_transpose(
    g: Builder,
    x: Value,
    width: int,
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
) -> Value:
    terms, growth = x.width * math.prod(kernel), math.prod(strides)
    g.work += x.positions * width * terms
    weights = g.weights(x.width, width, *kernel, terms=terms / growth)
    y = g.ConvTranspose(x, weights, g.bias(width), kernel_shape=kernel, strides=strides, pads=pads)
    return y.sized(width, x.positions * growth)


def squeeze_excite(g: Builder, x: Value, rank: int) -> Value:
    """Scale each channel by a gate on the means over ``rank`` axes."""
    pooled = g.GlobalAveragePool(x) if g.chance(0.7) else mean(g, x, [2, 3][:rank])
    narrow = g.Relu(conv(g, Value(pooled, x.width), max(2, x.width // 4), [1] * rank))
    gate = conv(g, narrow, x.width, [1] * rank)
    return g.Mul(x, hard_sigmoid(g, gate) if g.chance(0.6) else g.Sigmoid(gate))


def split_heads(g: Builder, x: Value, heads: int) -> Value:
    """Turn [batch, length, width] into [batch, heads, length, width / heads]."""
    return g.Transpose(view(g, x, 2, heads, x.width // heads), perm=[0, 2, 1, 3])


def attend(g: Builder, query: Value, keys: Value, values: Value, heads: int) -> Value:
    """Apply attention to what `split_heads` gave, join the heads, and project them."""
    scores = g.MatMul(query, g.Transpose(keys, perm=[0, 1, 3, 2]))
    root = math.sqrt(query.width / heads)
    scaled = g.Div(scores, root) if g.spells_out else g.Mul(scores, 1 / root)
    mixed = g.Transpose(g.MatMul(g.Softmax(scaled, axis=-1), values), perm=[0, 2, 1, 3])
    return dense(g, view(g, mixed, 2, query.width), query.width, RESIDUAL_GAIN)


def feed_forward(g: Builder, x: Value, factor: int, activation: str) -> Value:
    """Apply a transformer's residual block of two linear layers."""
    wide = activate(g, dense(g, layer_norm(g, x), factor * x.width), activation)
    return g.Add(x, dense(g, wide, x.width, RESIDUAL_GAIN))


def classify(g: Builder, x: Value, classes: int) -> Value:
    """Return logits, probabilities or their logarithms."""
    logits = dense(g, x, classes, gain=2.0)
    op = g.pick(None, "Softmax", "LogSoftmax")
    return getattr(g, op)(logits, axis=-1) if op else logits

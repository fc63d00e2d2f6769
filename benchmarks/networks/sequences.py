"""Networks over whole sequences: separable convolutions, attention, and taggers of words."""

from networks.builder import Builder, Value
from networks.layers import (
    RESIDUAL_GAIN,
    activate,
    attend,
    batch_norm,
    classify,
    conv,
    conv_block,
    dense,
    embed,
    feed_forward,
    join,
    layer_norm,
    mean,
    split,
    split_heads,
    squeeze_excite,
)
from networks.recurrences import draw_stack, over_batch_first


def _swap(g: Builder, x: Value) -> Value:
    """Move the channels from before time to after it, or back."""
    return g.Transpose(x, perm=[0, 2, 1])


def _features(g: Builder, batch: int | str, most_frames: int) -> Value:
    bands = g.pick(13, 40, 64, 80)
    return g.input("features", [batch, bands, g.free("frames", 16, most_frames)], bands)


def _finish(g: Builder, x: Value, batch: int | str) -> str:
    """Add a recurrent stack and a head to [batch, frames, width], and describe the stack."""
    stack, classes = draw_stack(g, 32, 320, both_ways=0.5), g.pick(2, 12, 29, 41, 129, 1025)
    x = over_batch_first(g, x, stack)
    if g.chance(0.25):
        pooled = Value(mean(g, x, [1], keepdims=0), x.width)
        g.output("scores", classify(g, pooled, classes), [batch, classes])
    else:
        g.output("scores", classify(g, x, classes), [batch, "steps", classes])
    return str(stack)


def quartznet(g: Builder) -> str:
    batch, width, activation = g.batch(), g.width(32, 320), g.pick("Relu", "Relu", "Swish")
    x = _features(g, batch, 1500)
    x = conv_block(g, x, width, [g.pick(3, 5, 11)], activation, [g.pick(1, 2)])
    blocks, repeats, excites = g.number(1, 5), g.number(1, 3), g.chance(0.3)
    kernel = g.pick(3, 5, 9, 13, 17, 33)
    for block in range(blocks):
        y, dilation = x, g.pick(1, 1, 1, 2, 2**block)
        for repeat in range(repeats):
            y = activate(g, y, activation) if repeat else y
            y = conv(g, y, width, [kernel + 2 * block], groups=width, dilation=dilation)
            y = batch_norm(g, conv(g, y, width, [1]))
        y = squeeze_excite(g, y, 1) if excites else y
        x = batch_norm(g, conv(g, x, width, [1])) if g.chance(0.5) else x
        x = activate(g, g.Add(y, x), activation)
    return f"QuartzNet {blocks}x{repeats}x{width} k{kernel}, {_finish(g, _swap(g, x), batch)}"


def _convolution_module(g: Builder, x: Value, kernel: int) -> Value:
    signal, gate = split(g, conv(g, _swap(g, layer_norm(g, x)), 2 * x.width, [1]), 2, 1)
    y = conv_block(g, g.Mul(signal, g.Sigmoid(gate)), x.width, [kernel], "Swish", groups=x.width)
    return g.Add(x, _swap(g, conv(g, y, x.width, [1], gain=RESIDUAL_GAIN)))


def conformer(g: Builder) -> str:
    batch, heads, blocks = g.batch(4), g.pick(1, 2, 4, 4, 8), g.number(1, 4)
    width, activation = heads * g.width(12, 64), g.pick("Swish", "Gelu", "Relu")
    x = _features(g, batch, 800)
    for _ in range(g.number(1, 2)):
        x = conv_block(g, x, width, [3], activation, [2])
    x, kernel, factor = _swap(g, x), g.pick(None, 7, 9, 15, 31), g.pick(2, 4)
    has_two_halves = kernel and g.chance(0.5)
    for _ in range(blocks):
        x = feed_forward(g, x, factor, activation) if has_two_halves else x
        normal = layer_norm(g, x)
        parts = [split_heads(g, dense(g, normal, width), heads) for _ in range(3)]
        x = g.Add(x, attend(g, *parts, heads))
        x = _convolution_module(g, x, kernel) if kernel else x
        x = feed_forward(g, x, factor, activation)
    kind = f"conformer k{kernel}" if kernel else "transformer"
    return f"{kind} {blocks}x{width} {heads} heads, {_finish(g, layer_norm(g, x), batch)}"


def tagger(g: Builder) -> str:
    batch, words, width = g.batch(32), g.number(60, 8000), g.width(24, 300)
    axes = [batch, g.free("length", 3, 300)]
    x = embed(g, g.input("words", axes, ids_below=words), words, width)
    if g.chance(0.3):
        x = join(g, [x, embed(g, g.input("cases", axes, ids_below=8), 8, g.width(8, 32))], 2)
    if g.chance(0.3):
        x = _swap(g, conv_block(g, _swap(g, x), width, [g.pick(3, 5)], "Relu"))
    stack = draw_stack(g, 32, 400, both_ways=0.6)
    x = over_batch_first(g, x, stack)
    if g.chance(0.4):
        x = activate(g, dense(g, layer_norm(g, x), g.width(32, 256)), g.pick("Tanh", "Gelu"))
    classes = g.pick(g.number(5, 60), g.number(100, 2000), words)
    g.output("tags", classify(g, x, classes), [*axes, classes])
    return f"tagger {width}, {stack}, {classes} classes"


MAKERS = quartznet, conformer, tagger

"""Networks of 2-D convolutions, before a recurrent layer, round one, or as the cell itself."""

from collections.abc import Sequence

from networks.builder import Builder, Value
from networks.layers import (
    RESIDUAL_GAIN,
    activate,
    batch_norm,
    classify,
    conv,
    conv_block,
    conv_transpose,
    dense,
    join,
    mean,
    shape_of,
    size_of,
    split,
    squeeze_excite,
    view,
)
from networks.recurrences import (
    blend,
    draw_stack,
    lstm_gates,
    one_step,
    over_batch_first,
    over_sequence,
    with_state,
)

ACTIVATIONS = "Relu", "Relu", "Relu6", "HardSwish", "HardSwish", "Swish", "LeakyRelu"
SAME = [1, 1]


def vgg(g: Builder, x: Value, width: int, strides: Sequence[int], activation: str) -> Value:
    x = conv_block(g, x, width, [3, 3], activation)
    if strides == SAME:
        return x
    pooled = g.op(g, "MaxPool", "MaxPool", "AveragePool")(x, kernel_shape=strides, strides=strides)
    return pooled.sized(positions=x.positions / (strides[0] * strides[1]))


def resnet(g: Builder, x: Value, width: int, strides: Sequence[int], activation: str) -> Value:
    y = conv_block(g, x, width, [3, 3], activation, strides)
    groups = g.pick(1, 1, 1, 1, 2, 4) if width % 4 == 0 else 1
    dilation = g.pick(1, 1, 1, 2)
    y = conv(g, y, width, [3, 3], groups=groups, dilation=dilation, gain=RESIDUAL_GAIN)
    if strides != SAME or width != x.width:
        x = batch_norm(g, conv(g, x, width, [1, 1], strides))
    return activate(g, g.Add(batch_norm(g, y), x), activation)


def _depthwise(g: Builder, x: Value, strides: Sequence[int], activation: str) -> Value:
    kernel = [g.pick(3, 3, 3, 5, 5, 7)] * 2
    y = conv_block(g, x, x.width, kernel, activation, strides, groups=x.width)
    return squeeze_excite(g, y, 2) if g.chance(0.3) else y


def separable(g: Builder, x: Value, width: int, strides: Sequence[int], activation: str) -> Value:
    return conv_block(g, _depthwise(g, x, strides, activation), width, [1, 1], activation)


def mobilenet(g: Builder, x: Value, width: int, strides: Sequence[int], activation: str) -> Value:
    wide = conv_block(g, x, min(x.width * g.pick(2, 3, 4, 6), 576), [1, 1], activation)
    y = batch_norm(g, conv(g, _depthwise(g, wide, strides, activation), width, [1, 1]))
    return g.Add(x, y) if strides == SAME and width == x.width else y


def backbone(g: Builder, x: Value, stages: Sequence[Sequence[int]]) -> tuple[Value, str]:
    """Apply a stem and a stage for each further pair of strides. Also return a description."""
    block, activation = g.pick(vgg, resnet, separable, mobilenet, mobilenet), g.pick(*ACTIVATIONS)
    first = g.width(8, 48)
    x = conv_block(g, x, first, [g.pick(3, 3, 3, 5, 7)] * 2, activation, stages[0])
    for strides in stages[1:]:
        width = min(256, g.width(1.2 * x.width, 2.2 * x.width))
        for index in range(g.pick(1, 1, 2, 2, 3)):
            x = block(g, x, width, SAME if index else strides, activation)
    return x, f"{block.__name__} {first}-{x.width} {activation}"


def text_line(g: Builder) -> str:
    batch, channels, height = g.batch(6), g.pick(1, 3), g.pick(32, 32, 48, 64)
    axes = [batch, channels, height, g.free("width", 32, 1000)]
    stages = [g.pick(SAME, [2, 2], [2, 2]), [2, g.pick(1, 2)], [2, g.pick(1, 2)], [2, 1]]
    x, text = backbone(g, g.input("image", axes, channels, height), stages)
    height //= 8 * stages[0][0]
    columns = x.positions / height
    if g.chance(0.6):
        x = mean(g, x, [2], keepdims=0).sized(positions=columns)
    else:
        x = g.Reshape(x, [0, x.width * height, -1]).sized(x.width * height, columns)
    stack = draw_stack(g, 32, 256, both_ways=0.85)
    x = g.Transpose(over_sequence(g, g.Transpose(x, perm=[2, 0, 1]), stack), perm=[1, 0, 2])
    classes = g.pick(37, 63, 97, 97, 187, 6625)
    g.output("characters", classify(g, x, classes), [batch, "columns", classes])
    return f"text line, {text}, {stack}"


def _frames_as_rows(g: Builder, x: Value, bins: int) -> Value:
    """Turn [batch, channels, frames, bins] into [batch, frames, channels * bins]."""
    rows = view(g, g.Transpose(x, perm=[0, 2, 1, 3]), 2, x.width * bins)
    return rows.sized(x.width * bins, x.positions / bins)


def spectrogram(g: Builder) -> str:
    batch, bins = g.batch(), g.pick(32, 48, 64, 80, 128)
    x = g.input("spectrogram", [batch, 1, g.free("frames", 16, 1000), bins], 1, bins)
    stages = [[g.pick(1, 2), 2] for _ in range(g.number(2, 4))]
    x, text = backbone(g, x, stages)
    stack, classes = draw_stack(g, 32, 256, both_ways=0.5), g.number(2, 527)
    x = over_batch_first(g, _frames_as_rows(g, x, bins >> len(stages)), stack)
    g.output("events", g.Sigmoid(dense(g, x, classes)), [batch, "steps", classes])
    return f"spectrogram, {text}, {stack}"


def video(g: Builder) -> str:
    """Classify small frames: a clip of them, or one frame from each of many cameras."""
    side, channels, is_clip = g.pick(32, 48, 64, 96, 112), g.pick(1, 3, 3), g.chance(0.6)
    count = g.free("frames" if is_clip else "cameras", 1, 64)
    x = g.input("video", [count, channels, side, side], channels, side * side)
    x, text = backbone(g, x, [[2, 2]] * g.number(3, 4))
    x = g.Flatten(g.GlobalAveragePool(x).sized(positions=1))
    stack, classes = draw_stack(g, 32, 256), g.number(2, 101)
    if is_clip:
        x = g.Squeeze(over_sequence(g, g.Unsqueeze(x, [1]), stack), [1])
    else:
        x = one_step(g, x, stack, count)
    g.output("actions", classify(g, x, classes), [count, classes])
    return f"video, {text}, {stack}"


def enhancer(g: Builder) -> str:
    """Mask a spectrum, with an encoder and a decoder along frequency, as CRN does."""
    batch, bins, parts = g.batch(4), g.pick(65, 129, 161, 257), g.pick(1, 2)
    axes = [batch, parts, g.free("frames", 1, 400), bins]
    x = spectrum = g.input("spectrum", axes, parts, bins)
    activation, kernel = g.pick("Elu", "Relu", "LeakyRelu"), [g.pick(1, 2), g.pick(3, 3, 5)]
    past, side, width, skips = kernel[0] - 1, kernel[1] // 2, g.width(8, 24), []
    for _ in range(g.number(3, 5)):
        x = conv_block(g, x, width, kernel, activation, [1, 2], pads=[past, side, 0, side])
        skips.append(x)
        bins, width = bins // 2 + 1, min(64, width * g.pick(1, 2))
    stack = draw_stack(g, 48, 320)
    rows = g.Transpose(_frames_as_rows(g, x, bins), perm=[1, 0, 2])
    rows = with_state(g, rows, stack, batch) if g.chance(0.5) else over_sequence(g, rows, stack)
    rows = view(g, dense(g, rows, x.width * bins, gain=2.0), 2, x.width, bins)
    x = g.Transpose(rows, perm=[1, 2, 0, 3]).sized(x.width, x.positions)
    text, adds_skips = f"CRN {skips[0].width}-{x.width} {activation}, {stack}", g.chance(0.4)
    while skips:
        x = g.Add(x, skips.pop()) if adds_skips else join(g, [x, skips.pop()], 1)
        x = conv_transpose(g, x, skips[-1].width if skips else parts, kernel, [1, 2], [0, side] * 2)
        if past:
            x = g.Slice(x, [0], [-past], [2])
        x = activate(g, batch_norm(g, x), activation) if skips else g.Sigmoid(x)
    g.output("enhanced", g.Mul(spectrum, x), axes)
    return text


def conv_gru(g: Builder, x: Value, h: Value, kernel: Sequence[int]) -> Value:
    """Return the new state of a GRU whose products are convolutions."""
    reset, update = split(g, g.Sigmoid(conv(g, join(g, [x, h], 1), 2 * h.width, kernel)), 2, 1)
    new = g.Tanh(conv(g, join(g, [x, g.Mul(reset, h)], 1), h.width, kernel))
    return blend(g, h, new, update)


def _conv_cell(g: Builder, x: Value, op: str, batch: int | str, scale: int) -> Value:
    """Take a step at 1 / ``scale`` of the picture's size, with the state as inputs and outputs."""
    axes, kernel = [batch, x.width, f"height/{scale}", f"width/{scale}"], [g.pick(3, 3, 3, 5)] * 2
    h = g.input(f"h{scale}_in", axes, x.width, x.positions)
    if op == "GRU":
        h = conv_gru(g, x, h, kernel)
    else:
        c = g.input(f"c{scale}_in", axes, x.width, x.positions)
        h, c = lstm_gates(g, conv(g, join(g, [x, h], 1), 4 * x.width, kernel), c)
        g.output(f"c{scale}_out", c, axes)
    return g.output(f"h{scale}_out", h, axes)


def _resized_like(g: Builder, x: Value, skip: Value, mode: str) -> Value:
    if g.spells_out:
        sizes = [size_of(g, x, 0), x.width, size_of(g, skip, 2), size_of(g, skip, 3)]
        larger = g.Resize(x, "", "", shape_of(g, *sizes), mode=mode)
    elif mode == "nearest":
        form = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        larger = g.Resize(x, "", [1.0, 1.0, 2.0, 2.0], mode=mode, **form)
    else:
        larger = g.Resize(x, "", [1.0, 1.0, 2.0, 2.0], mode=mode)
    return larger.sized(positions=skip.positions)


def matting(g: Builder) -> str:
    """Segment one frame, with a U-Net that has convolutional cells on its way up."""
    batch, depth, op = g.batch(2), g.number(2, 4), g.pick("GRU", "GRU", "LSTM")
    sides = [g.free(name, 32, 320, step=2**depth) for name in ("height", "width")]
    x = g.input("frame", [batch, 3, *sides], 3)
    block, activation = g.pick(vgg, resnet, separable, mobilenet), g.pick(*ACTIVATIONS)
    skips, width, mode = [], g.width(8, 24), g.pick("linear", "nearest")
    for level in range(depth):
        skips.append(x)
        if level:
            x = block(g, x, g.width(x.width, 2 * x.width), [2, 2], activation)
        else:
            x = conv_block(g, x, width, [3, 3], activation, [2, 2])
    text = f"Conv{op} U-Net, {block.__name__} {width}-{x.width} {activation}"
    for level in range(depth, 0, -1):
        if level == depth or g.chance(0.6):
            x = _conv_cell(g, x, op, batch, 2**level)
        skip = skips.pop()
        x = join(g, [_resized_like(g, x, skip, mode), skip], 1)
        x = conv_block(g, x, max(8, skip.width), [3, 3], activation)
    g.output("alpha", g.Sigmoid(conv(g, x, 1, [1, 1])), [batch, 1, *sides])
    return text


MAKERS = text_line, text_line, text_line, spectrogram, video, enhancer, matting, matting

"""Vocoders: a recurrent layer on frames, then upsampling and stacks of dilated convolutions."""

from networks.builder import Builder, Value
from networks.layers import RESIDUAL_GAIN, activate, conv, conv_transpose, split
from networks.recurrences import draw_stack, over_sequence


def _nonlinear(g: Builder, x: Value, style: str) -> Value:
    if style == "InstanceNorm":
        x = g.InstanceNormalization(x, g.scales(x.width), g.bias(x.width))
    if style == "snake":
        rate = g.rng.uniform(0.5, 1.5, (1, x.width, 1))
        return g.Add(x, g.Mul(g.Pow(g.Sin(g.Mul(x, rate)), 2.0), 1 / rate))
    return activate(g, x, "Elu" if style == "Elu" else "LeakyRelu")


def _residual(g: Builder, x: Value, style: str, kernel: int, dilation: int, second: int) -> Value:
    """Apply a dilated convolution, and then one with the kernel ``second``, and add the input."""
    if style == "gated":
        signal, gate = split(g, conv(g, x, 2 * x.width, [kernel], dilation=dilation), 2, 1)
        y = g.Mul(g.Tanh(signal), g.Sigmoid(gate))
    else:
        y = conv(g, _nonlinear(g, x, style), x.width, [kernel], dilation=dilation)
        y = _nonlinear(g, y, style)
    return g.Add(x, conv(g, y, x.width, [second], gain=RESIDUAL_GAIN))


def _stacks(g: Builder, x: Value, style: str, kernels: list[int], dilations: list[int]) -> Value:
    """Return the mean of a residual stack for each kernel."""
    total, is_pointwise = None, style in ("gated", "Elu")
    for kernel in kernels:
        y = x
        for dilation in dilations:
            y = _residual(g, y, style, kernel, dilation, 1 if is_pointwise else kernel)
        total = g.Add(total, y) if total else y
    return g.Div(total, float(len(kernels))) if len(kernels) > 1 else total


def vocoder(g: Builder) -> str:
    batch, bands = g.batch(2), g.pick(20, 40, 64, 80, 100, 128)
    x = g.input("mel", [batch, bands, g.free("frames", 4, 300)], bands)
    style = g.pick("LeakyRelu", "LeakyRelu", "snake", "InstanceNorm", "gated", "Elu")
    stack, first = draw_stack(g, 32, 256, both_ways=0.5), g.width(32, 256)
    if g.chance(0.5):
        x = conv(g, x, stack.units, [g.pick(3, 5, 7)])
    x = g.Transpose(over_sequence(g, g.Transpose(x, perm=[2, 0, 1]), stack), perm=[1, 2, 0])
    x = conv(g, x, first, [g.pick(1, 3, 7)], gain=2.0)
    kernels = g.pick([3], [3], [5], [7], [3, 7], [3, 5, 7], [3, 7, 11])
    dilations = g.pick([1], [1, 3], [1, 2], [1, 3, 5], [1, 3, 9], [1, 2, 4, 8])
    rates = sorted((g.pick(2, 2, 3, 4, 4, 5, 8) for _ in range(g.number(1, 4))), reverse=True)
    for rate in rates:
        pads, width = [(rate + 1) // 2, rate // 2], max(4, x.width // 2)
        x = conv_transpose(g, _nonlinear(g, x, style), width, [2 * rate], [rate], pads)
        x = _stacks(g, x, style, kernels, dilations)
    wave = g.Tanh(conv(g, _nonlinear(g, x, style), 1, [7], gain=0.5))
    g.output("wave", wave, [batch, 1, "samples"])
    return f"{stack}, {first} up {'x'.join(map(str, rates))}, {style} {kernels}"


MAKERS = (vocoder,)

"""Steps that warp and resize pictures, between convolutions, as video models do."""

import numpy as np

from random_graphs.forms import recurrence


def _convolved(dice, b, x, inputs, outputs):
    return b.Conv(x, dice.normal(outputs, inputs, 3, 3, scale=0.4 / inputs), pads=[1] * 4)


def _warped(dice, b, x, flow):
    return b.GridSample(
        x,
        b.Transpose(flow, perm=[0, 2, 3, 1]),
        mode=dice.pick("bilinear", "bilinear", "nearest", "bicubic"),
        padding_mode=dice.pick("zeros", "border", "reflection"),
        align_corners=dice.number(0, 1),
    )


def _resized(dice, b, x, *target):
    alignments = "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
    return b.Resize(
        x,
        "",
        *target,
        mode=dice.pick("linear", "nearest"),
        nearest_mode=dice.pick("floor", "ceil"),  # releases of ORT differ on near ties
        coordinate_transformation_mode=dice.pick(*alignments),
    )


def draw(dice):
    channels = dice.pick(1, 2, 3, 5, 16, 19)

    def step(b, position, x, flow, h):
        y = b.Add(x, h)
        for _ in range(dice.number(1, 4)):
            scales = np.float32([1, 1, *dice.among([0.5, 0.7, 1, 1.5, 2, 3], 2)])
            y = dice.call(
                lambda y=y: _warped(dice, b, y, flow),
                lambda y=y: _convolved(dice, b, y, channels, channels),
                lambda y=y: b.Transpose(b.Sin(y), perm=[0, 1, 3, 2]),
                lambda y=y, scales=scales: _resized(
                    dice, b, _resized(dice, b, y, scales), "", b.Shape(x)
                ),
            )
        return b.Tanh(b.ReduceMean(y, axes=[0, 2, 3])), y

    def entries(rows, height, width):
        return [dice.normal(rows, channels, height, width), dice.normal(rows, 2, height, width)]

    sizes = [(1, dice.number(2, 20), dice.number(2, 40)) for _ in range(2)] + [(2, 3, 2)]
    variants = [{"rows": rows, "height": height, "width": width} for rows, height, width in sizes]
    state = dice.normal(1, channels, 1, 1)
    return recurrence(dice, step, entries, [state], variants=variants[: dice.pick(1, 3)])

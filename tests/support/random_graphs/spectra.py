"""Fourier bases as weights, whose sines are exact zeros at the first and the last bin."""

import numpy as np

from random_graphs.forms import recurrence


def _basis(dice, size, is_interleaved):
    angles = 2 * np.pi * np.outer(np.arange(size // 2 + 1), np.arange(size)) / size
    parts = np.stack([np.cos(angles), dice.pick(1, -1) * np.sin(angles)], int(is_interleaved))
    parts[np.abs(parts) < 1e-9] = 0
    window = dice.pick(np.ones(size), np.hanning(size + 1)[:-1], np.hamming(size))
    return (parts * window).reshape(-1, size).astype(np.float32)


def _phase(b, real, imaginary):
    """atan2, as exporters spell it."""
    angle = b.Atan(b.Div(imaginary, real))
    turned = b.Where(b.Greater(imaginary, 0.0), b.Add(angle, np.pi), b.Sub(angle, np.pi))
    return b.Where(b.Less(real, 0.0), turned, angle)


def draw(dice):
    size, is_interleaved = dice.pick(16, 64, 128, 128, 256), dice.chance(0.3)
    hop, bins, has_infinities = size // 2, size // 2 + 1, dice.chance(0.3)
    frames, basis = dice.pick(1, 2, 16), _basis(dice, size, is_interleaved)

    def step(b, position, x, cache):
        seen = b.Concat(cache, x, axis=2)
        if frames == 1 and dice.chance(0.5):
            spectrum = b.Transpose(b.MatMul(seen, basis.T.copy()), perm=[0, 2, 1])
        else:
            spectrum = b.Conv(seen, basis[:, None], strides=[hop])
        if is_interleaved:
            real, imaginary = (b.Slice(spectrum, [i], [2 * bins], [1], [2]) for i in (0, 1))
        else:
            real, imaginary = (b.Slice(spectrum, [i], [i + bins], [1]) for i in (0, bins))
        decided = dice.call(
            lambda: _phase(b, real, imaginary),
            lambda: b.Cast(dice.op(b, "Equal", "Less", "Greater")(imaginary, 0.0), to=1),
            lambda: b.Atan(b.Div(real, b.Abs(imaginary))),
        )
        ends = b.Gather(decided, [0, bins - 1], axis=1)  # the other bins are not exact
        return b.Slice(seen, [-hop], [2**62], [2]), ends, b.Clip(b.Mul(spectrum, 0.1), -9.0, 9.0)

    # These tones keep the cosines of those two bins far from zero.
    level, ripple = dice.pick(-3, 3), dice.pick(-3, 3)

    def signal(length):
        tones = level + ripple * (-1) ** np.arange(length)
        return (dice.normal(1, 1, length, scale=0.5) + tones).astype(np.float32)

    def entries():
        x = signal(hop * frames)
        if has_infinities and dice.chance(0.3):
            x[0, 0, dice.number(0, x.size - 1)] = dice.pick(np.inf, -np.inf)
        return [x]

    return recurrence(dice, step, entries, [signal(hop)], outputs=2, tolerance=2e-4)

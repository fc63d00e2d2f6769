"""The random choices that every generator makes."""

import numpy as np


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def number(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def call(self, *options):
        return self.pick(*options)()

    def op(self, g, *names):
        return getattr(g, self.pick(*names))

    def normal(self, *shape, scale=1.0):
        return np.asarray(self.rng.normal(size=shape) * scale, np.float32)

    def whole(self, *shape, most=4):
        """Return floats that are whole numbers."""
        return np.asarray(self.rng.integers(-most, most + 1, shape), np.float32)

    def among(self, values, *shape, dtype=np.float32):
        return np.asarray(self.rng.choice(np.array(values, dtype), shape), dtype)

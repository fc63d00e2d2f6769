"""A graph that picks its own sizes and attributes, from a seed."""

from graphs import Graph

SIZES = [1, 2, 3, 5, 7, 8, 17, 33]


class Sample(Graph):
    opset = 21

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def maybe(self):
        return bool(self.rng.integers(2))

    def numbers(self, count, low, high):
        return self.rng.integers(low, high + 1, count).tolist()

    def sizes(self, count, largest=33):
        return [self.pick(*(size for size in SIZES if size <= largest)) for _ in range(count)]

    def data(self, *shape, fixed=(), values=None):
        """Add an input. Each axis is free half of the time, unless it is among ``fixed``."""
        declared = [n if i in fixed or self.maybe() else None for i, n in enumerate(shape)]
        values = self.random(*shape, scale=1) if values is None else values
        return self.input(f"x{len(self.feeds)}", values, declared)

    def some(self, **attributes):
        return {name: value for name, value in attributes.items() if self.maybe()}

    def sliding(self, count):
        """Return a kernel's sizes, and the attributes that say how it moves."""
        kernel = self.numbers(count, 1, 5)
        moves = self.some(strides=self.numbers(count, 1, 3), dilations=self.numbers(count, 1, 3))
        pads = [int(self.rng.integers(size)) for size in kernel * 2]
        padding = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        return kernel, moves | self.pick({}, {"pads": pads}, {"pads": pads}, {"auto_pad": padding})

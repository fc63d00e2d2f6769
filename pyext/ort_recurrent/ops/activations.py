"""Activations"""

import math

from ort_recurrent.ops.arithmetic import FloatFunction
from ort_recurrent.ops.elementwise import Elementwise, Unary
from ort_recurrent.ops.emitter import Emitter
from ort_recurrent.ops.record import describes
from ort_recurrent.program.instructions import Register


@describes("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")
class Plain(FloatFunction):
    """An instruction has the op's name."""


@describes("Elu", "HardSigmoid", "LeakyRelu")
class WithParameters(Unary):
    def lower(self, b: Emitter) -> Register:
        default = {"Elu": 1.0, "HardSigmoid": 0.2, "LeakyRelu": 0.01}[self.name]
        alpha, beta = self.attribute("alpha", default), self.attribute("beta", 0.5)
        return b.elementwise(self.name, self.floats(b), alpha=alpha, beta=beta)


@describes("PRelu")
class PRelu(Elementwise):
    def lower(self, b: Emitter) -> Register:
        return b.elementwise("PRelu", self.floats(b), self.floats(b, 1))


@describes("ThresholdedRelu")
class ThresholdedRelu(Unary):
    def lower(self, b: Emitter) -> Register:
        x = self.floats(b)
        passes = b.elementwise("Greater", x, self.attribute("alpha", 1.0))
        return b.elementwise("Where", passes, x, 0.0)


@describes("Selu")
class Selu(Unary):
    def lower(self, b: Emitter) -> Register:
        elu = b.elementwise("Elu", self.floats(b), alpha=self.attribute("alpha", 1.6732632))
        return b.affine(elu, self.attribute("gamma", 1.050701))


@describes("Celu")
class Celu(Unary):
    limits = "`alpha` above 0"

    def lower(self, b: Emitter) -> Register:
        x, alpha = self.floats(b), self.attribute("alpha", 1.0)
        if not alpha > 0:
            raise self.declined("has an alpha that is not above 0")
        curve = b.affine(b.elementwise("Elu", b.affine(x, 1 / alpha), alpha=1), alpha)
        # Scaled, a large x would overflow.
        return b.elementwise("Where", b.elementwise("Greater", x, 0.0), x, curve)


class Gated(Unary):
    """x times a function of x."""

    def gate(self, b: Emitter, x: Register) -> Register:
        raise NotImplementedError

    def lower(self, b: Emitter) -> Register:
        x = self.floats(b)
        return b.elementwise("Mul", x, self.gate(b, x))


@describes("HardSwish")
class HardSwish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@describes("Swish")
class Swish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Sigmoid", b.affine(x, self.attribute("alpha", 1.0)))


@describes("Mish")
class Mish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Tanh", b.elementwise("Softplus", x))


@describes("Gelu")
class Gelu(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        approximation = self.attribute("approximate", "none")
        if approximation == "none":
            return b.affine(b.elementwise("Erf", b.affine(x, math.sqrt(0.5))), 0.5, 0.5)
        if approximation != "tanh":
            raise self.declined("has an unknown approximation")
        cubic = b.elementwise("Mul", x, b.affine(b.elementwise("Mul", x, x), 0.044715, 1))
        # (1 + tanh(y)) / 2 is sigmoid(2y).
        return b.elementwise("Sigmoid", b.affine(cubic, math.sqrt(8 / math.pi)))

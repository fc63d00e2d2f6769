"""Records of the activation functions."""

import math

from ort_recurrent.compiler.ops.arithmetic import FloatFunction
from ort_recurrent.compiler.ops.elementwise import Elementwise, Unary
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import Trait, describes
from ort_recurrent.compiler.program.registers import Register

# The activations that ORT fuses into a product, each with its parameters' defaults, in ORT's order.
PARAMETERS: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
    "ThresholdedRelu": {"alpha": 1.0},
}


@describes("Relu", "Softplus", traits=Trait.ACTIVATION | Trait.IN_CELLS)
@describes("Sigmoid", "Softsign", "Tanh", traits=Trait.BOUNDED | Trait.IN_CELLS)
class Plain(FloatFunction):
    """An activation with no parameters."""


@describes("Elu", "LeakyRelu", traits=Trait.ACTIVATION | Trait.IN_CELLS)
@describes("HardSigmoid", traits=Trait.BOUNDED | Trait.IN_CELLS)
class WithParameters(Unary):
    def parameter(self, name: str) -> float:
        return float(self.attribute(name, PARAMETERS[self.name][name]))

    def lower(self, b: Emitter) -> Register:
        alpha, beta = self.parameter("alpha"), self.attribute("beta", 0.5)
        return b.elementwise(self.name, self.floats(b), alpha=alpha, beta=beta)


@describes("PRelu", traits=Trait.ACTIVATION)
class PRelu(Elementwise):
    def lower(self, b: Emitter) -> Register:
        return b.elementwise("PRelu", self.floats(b), self.floats(b, 1))


@describes("ThresholdedRelu", traits=Trait.IN_CELLS)
class ThresholdedRelu(WithParameters):
    def lower(self, b: Emitter) -> Register:
        x = self.floats(b)
        passes = b.elementwise("Greater", x, self.parameter("alpha"))
        return b.elementwise("Where", passes, x, 0.0)


@describes("Selu", traits=Trait.ACTIVATION)
class Selu(WithParameters):
    def lower(self, b: Emitter) -> Register:
        elu = b.elementwise("Elu", self.floats(b), alpha=self.parameter("alpha"))
        return b.affine(elu, self.parameter("gamma"))


@describes("Celu", traits=Trait.ACTIVATION)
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
    """An activation that multiplies x by a function of x."""

    def gate(self, b: Emitter, x: Register) -> Register:
        raise NotImplementedError

    def lower(self, b: Emitter) -> Register:
        x = self.floats(b)
        return b.elementwise("Mul", x, self.gate(b, x))


@describes("HardSwish", traits=Trait.ACTIVATION)
class HardSwish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@describes("Swish", traits=Trait.ACTIVATION)
class Swish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Sigmoid", b.affine(x, self.attribute("alpha", 1.0)))


@describes("Mish", traits=Trait.ACTIVATION)
class Mish(Gated):
    def gate(self, b: Emitter, x: Register) -> Register:
        return b.elementwise("Tanh", b.elementwise("Softplus", x))


@describes("Gelu", traits=Trait.ACTIVATION)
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

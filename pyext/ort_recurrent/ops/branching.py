"""Branches"""

import onnx_ir as ir

from ort_recurrent.ops.emitter import Emitter, shape_in
from ort_recurrent.ops.record import Op, describes
from ort_recurrent.program.instructions import Register


@describes("If")
class If(Op):
    """Its facts come from walking its branches, which `analysis.control_flow` does."""

    limits = (
        "a condition that follows from sizes, from booleans that do not change in the program, or "
        "from integer inputs of the model that are only tested for equality; branches whose ranks "
        "agree, unless one must lead to an error"
    )

    def graph(self, condition: bool) -> ir.Graph:
        branch: ir.Graph = self.attribute("then_branch" if condition else "else_branch")
        return branch

    def constant_condition(self) -> bool | None:
        condition = self.fact().scalar
        return condition if isinstance(condition, bool) else None

    def lower(self, b: Emitter) -> list[Register]:
        if (constant := self.constant_condition()) is not None:
            return b.branch(self.graph(constant))
        condition = b.condition(self.input())
        required = self.facts.required_conditions.get(self.node)
        if required is None:
            if_true, if_false = b.branch(self.graph(True)), b.branch(self.graph(False))
        else:
            results = b.branch(self.graph(required))
            errors = [_error_after(b, result) for result in results]
            if_true, if_false = (results, errors) if required else (errors, results)
        return [b.choose(condition, *pair) for pair in zip(if_true, if_false, strict=True)]


def _error_after(b: Emitter, x: Register) -> Register:
    """Return a register that cannot be planned, so that the program fails where the model does.

    It reads x, whose own error, if it has one, says more.
    """
    doubled = b.expand(b.unsqueeze(x, [0]), [2, *[1] * len(shape_in(x))])
    return b.squeeze(doubled, [0])

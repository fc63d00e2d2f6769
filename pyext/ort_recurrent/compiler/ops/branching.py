"""Records of If, and of a program that runs as an inner loop."""

import onnx_ir as ir

from ort_recurrent._core import MAX_NESTING
from ort_recurrent.base.signatures import DOMAIN, PROGRAM_OPS
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.nodes import Declined, label, op_of
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.record import RECORDS, Op, describes
from ort_recurrent.compiler.program.decoding import decode
from ort_recurrent.compiler.program.instructions.control import Fail, Loop
from ort_recurrent.compiler.program.ports import ConcatenatedOutput, Program
from ort_recurrent.compiler.program.registers import BOOL, FLOAT, Register, register_type


@describes("If")
class If(Op):
    """A branch, lowered to both sides and a Choose. `facts.control_flow` finds its facts."""

    limits = (
        "a condition that follows from sizes, from booleans that do not change in the program, or "
        "from integer inputs of the model that are only tested for equality; branches whose ranks "
        "agree, unless one must lead to an error. In a loop, any condition, if the branches "
        "agree in shape"
    )

    def graph(self, condition: bool) -> ir.Graph:
        branch: ir.Graph = self.attribute("then_branch" if condition else "else_branch")
        return branch

    def lower(self, b: Emitter) -> list[Register]:
        if isinstance(constant := self.fact().scalar, bool):
            return b.branch(self.graph(constant))
        try:
            condition = b.condition(self.input())
        except Declined:
            if not b.takes_steps:
                raise
            return self._lower_on_data(b)
        required = self.facts.required_conditions.get(self.node)
        if required is None:
            if_true, if_false = b.branch(self.graph(True)), b.branch(self.graph(False))
        else:
            results = b.branch(self.graph(required))
            errors = [b.apply(Fail(), result) for result in results]
            if_true, if_false = (results, errors) if required else (errors, results)
        return [b.choose(condition, *pair) for pair in zip(if_true, if_false, strict=True)]

    def _lower_on_data(self, b: Emitter) -> list[Register]:
        condition = b[self.input()]
        pairs = list(zip(b.branch(self.graph(True)), b.branch(self.graph(False)), strict=True))
        for first, second in zip(self.graph(True).outputs, self.graph(False).outputs, strict=True):
            shape = self.facts(first).shape
            if shape is None or shape != self.facts(second).shape:
                raise self.declined("depends on the data, and its branches may differ in shape")
        if self._is_cheap():
            scalar = b.reshape(condition, [])
            return [b.elementwise("Where", scalar, *pair) for pair in pairs]
        return [b.choose(condition, *pair) for pair in pairs]

    def _is_cheap(self) -> bool:
        """Return whether both branches may as well be computed: they are short, and cannot fail."""
        nodes = [node for taken in (True, False) for node in self.graph(taken)]
        work = [node for node in nodes if op_of(node) not in ("Constant", "Identity")]
        records = [RECORDS.get(op_of(node), Op)(self.facts, node) for node in work]
        return len(records) <= policy.MOST_NODES_IN_VAIN and all(
            isinstance(record, Elementwise) and record.cannot_fail() for record in records
        )


def note_steady_states(node: ir.Node) -> None:
    """Record that a program's states keep their shapes, which an inner loop may need."""
    node.meta["has_steady_states"] = True


def let_join_its_step(node: ir.Node) -> None:
    """Let a loop's program become an instruction of the step around it, though that is no loop."""
    node.meta["joins_its_step"] = True


@describes(*(f"{DOMAIN}.{op}" for op in PROGRAM_OPS))
class InnerLoop(Op):
    """A loop that is already compiled, which the loop around it takes in as an instruction."""

    limits = (
        "only inside a loop, or in a model from `with_stft`. If the data count its steps, it must "
        "stack nothing, and its states must keep their shapes"
    )

    def lower(self, b: Emitter) -> list[Register]:
        if not b.takes_steps and not self.node.meta.get("joins_its_step"):
            raise self.declined("is a program already")
        body = decode(self.node, lambda value: self.facts(value).shape, self.facts.constant)
        self._check(body)
        operands = {}
        for register in body.inputs():
            assert isinstance(register.source, ir.Value)
            weights = register.constant
            operands[register] = b[register.source] if weights is None else b.constant(weights)
        types = [output.tensor_type for output in body.outputs]
        for output in body.outputs:
            output.type = FLOAT if output.tensor_type == BOOL else register_type(output.tensor_type)
        results = b.loop(body, operands)
        return [b.cast(x, to) if to == BOOL else x for x, to in zip(results, types, strict=True)]

    def _check(self, body: Program) -> None:
        joins = any(isinstance(output, ConcatenatedOutput) for output in body.outputs)
        has_free_count = body.step_count is not None or body.continue_while is not None
        if has_free_count and joins:
            reason = "has results whose length depends on the data"
        elif has_free_count and not self.node.meta.get("has_steady_states"):
            reason = "has a state that may change its shape, and steps that the data count"
        elif body.keyed_inputs:
            reason = "has a branch that an outer value decides"
        elif _depth(body) >= MAX_NESTING:
            reason = f"lies more than {MAX_NESTING} loops deep"
        else:
            return
        raise Declined(f"its inner loop {label(self.node)!r} {reason}")


def _depth(program: Program) -> int:
    operations = [instruction.operation for instruction in program.instructions]
    return max((1 + _depth(each.body) for each in operations if isinstance(each, Loop)), default=0)

"""A view of an ONNX Loop node that lines up its four lists of values.

node's inputs     trip count    condition    initial values
body's inputs     iteration     condition    inner values
body's outputs                  condition    next values       scan outputs
node's outputs                               final values      scan outputs
"""

from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.compiler.graph.nodes import attribute, operand

FIRST_STATE = 2  # among the inputs of the node, and of its body


@dataclass
class State:
    """A value that a loop carries, by a back edge from ``next`` to ``inner``."""

    initial: ir.Value
    inner: ir.Value
    next: ir.Value
    final: ir.Value | None  # the outer value that the last step's `next` stands for


class LoopNode:
    """The parts of a valid Loop. A state's index is that of its final value in the outputs."""

    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.body: ir.Graph = attribute(node, "body")
        self.trip_count, self.condition = node.inputs[:FIRST_STATE]
        self.iteration, self.inner_condition = self.body.inputs[:FIRST_STATE]

    @property
    def continue_while(self) -> ir.Value:
        return self.body.outputs[0]

    @property
    def state_count(self) -> int:
        return len(self.body.inputs) - FIRST_STATE

    def input_index(self, index: int) -> int:
        """Return a state's position among the inputs of the node, and of its body."""
        return FIRST_STATE + index

    def next_index(self, index: int) -> int:
        """Return the position among the body's outputs of a state or a scan output."""
        return 1 + index

    def state(self, index: int) -> State:
        initial = operand(self.node, self.input_index(index))
        inner = self.body.inputs[self.input_index(index)]
        following = self.body.outputs[self.next_index(index)]
        return State(initial, inner, following, self.node.outputs[index])

    def states(self) -> list[State]:
        return [self.state(index) for index in range(self.state_count)]

    def scan_outputs(self) -> list[tuple[ir.Value, ir.Value]]:
        """Return each scan output, as one step gives it and as the node does."""
        inner = self.body.outputs[self.next_index(self.state_count) :]
        return list(zip(inner, self.node.outputs[self.state_count :], strict=True))

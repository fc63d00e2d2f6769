"""Follow a Loop's state back through one step, to find what appends to it."""

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.compiler.facts.dead_ends import branch_for
from ort_recurrent.compiler.graph.loop_node import LoopNode
from ort_recurrent.compiler.graph.nodes import Declined, op_of, operand


@dataclass
class Append:
    """A node that may lengthen the state, its output ``index``: by itself, or as an If or Loop."""

    node: ir.Node
    index: int
    within: list[list["Append"]]  # in each branch, or in the body


class AppendTrace:
    """Traces a state through one step. Raises Declined if it does more than grow.

    ``is_append`` tells the nodes that add their second input to their first. ``may_enter`` tells
    the inner loops that the state may go through.
    """

    def __init__(
        self,
        loop: LoopNode,
        index: int,
        is_append: Callable[[ir.Node], bool],
        may_enter: Callable[[ir.Node], bool] = lambda node: True,
    ) -> None:
        self._is_append, self._may_enter = is_append, may_enter
        self._uses: set[tuple[ir.Node, int]] = set()  # that only hand the state on
        self.values: set[ir.Value] = set()  # each form that the state takes
        self.branches: set[ir.Graph] = set()
        self.appenders: list[ir.Node] = []  # at any depth
        self.appends = self._in_body(loop, index)

    def is_read(self) -> bool:
        """Return whether a step does anything with the state but hand it on."""
        return any(not self._uses.issuperset(value.uses()) for value in self.values)

    def _in_body(self, loop: LoopNode, index: int) -> list[Append]:
        if index >= loop.state_count:
            raise Declined("it is not a carried value")
        state = loop.state(index)
        start, appends = self._follow(loop.body, state.next)
        if start is not state.inner:
            raise Declined("the list is replaced")
        return appends

    def _follow(self, graph: ir.Graph, value: ir.Value) -> tuple[ir.Value, list[Append]]:
        """Go back from a graph's output. Return the value that enters it, and the appends."""
        appends: list[Append] = []
        times_returned = 1
        while value.graph is graph:
            if list(graph.outputs).count(value) != times_returned:
                raise Declined("the list is handed on twice")
            self.values.add(value)
            if (node := value.producer()) is None:
                break
            times_returned = 0
            if op_of(node) == "Identity":
                value = self._input_of(node, 0)
            else:
                index = list(node.outputs).index(value)
                value, within = self._through(node, index)
                appends.insert(0, Append(node, index, within))
        return value, appends

    def _through(self, node: ir.Node, index: int) -> tuple[ir.Value, list[list[Append]]]:
        """Return the value that an output is a longer form of, and the appends in its graphs."""
        if self._is_append(node):
            self.appenders.append(node)
            return self._input_of(node, 0), []
        if op_of(node) == "If":
            branches = [branch_for(node, taken) for taken in (True, False)]
            self.branches.update(branches)
            (start, first), (other, second) = (self._follow(b, b.outputs[index]) for b in branches)
            if start is other:
                return start, [first, second]
        if op_of(node) == "Loop" and self._may_enter(node):
            loop = LoopNode(node)
            within = [self._in_body(loop, index)]
            return self._input_of(node, loop.input_index(index)), within
        raise Declined("it is not known how much is appended")

    def _input_of(self, node: ir.Node, index: int) -> ir.Value:
        self._uses.add((node, index))
        return operand(node, index)

"""Prove that a model can run in chunks, and find the recurrent nodes that step through time.

Values that hold frames are followed from the inputs. Every node that reads one must treat each
step on its own, or be a forward recurrence. What a recurrence ends with, such as its final state or
its last output, may go to the model's outputs but not back into the frames.
"""

import contextlib
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from ort_recurrent.analysis.time_axis import (
    TimeAxis,
    depends_on_length,
    follow_time,
    repeated_over_time,
    time_axis_in,
)
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph import layouts
from ort_recurrent.graph.nodes import (
    Declined,
    ancestors,
    describe,
    is_used,
    made_by,
    op_of,
    operand,
    reads,
)
from ort_recurrent.graph.recurrent_node import RecurrentNode, is_recurrent
from ort_recurrent.graph.symbols import Expr, product
from ort_recurrent.ops import arguments as args
from ort_recurrent.recurrence.ports import Ports, ports_of


class NotStreamable(ValueError):
    """Chunks would not give what the whole sequence gives."""


@contextlib.contextmanager
def blaming(node: ir.Node) -> Iterator[None]:
    try:
        yield
    except Declined as declined:
        raise NotStreamable(
            f"the model cannot be streamed because of {describe(node)}: {declined}"
        ) from None


class ChunkProof:
    def __init__(self, editor: Editor, steps: Expr) -> None:
        """Raises NotStreamable, naming the node, if chunks would not give what the whole does."""
        self.editor, self.facts, self.steps = editor, editor.facts, steps
        graph = editor.model.graph
        self.frames = {
            v: TimeAxis(shape.index(steps))
            for v in graph.inputs
            if steps in (shape := self.facts(v).shape or ())
        }
        self.endings: set[ir.Value] = set()
        self.positional: set[ir.Value] = set()  # from the chunk's length, as a Range of it is
        self.hidden_sizes: set[Expr] = set()  # symbols that may stand for a function of the length
        self.row_orders: dict[ir.Value, ir.Value] = {}
        # Each recurrence through time, with the permutation that its rows have been through.
        self.recurrences: dict[ir.Node, ir.Value | None] = {}
        # Exporters run a first step only to take its shape, which is known without it.
        given = self._sizes_in(graph.inputs)
        needed = ancestors(
            graph.outputs,
            lambda v: (
                self.facts(v).fill is not None
                and self._sizes_in([v]) <= given
                and not v.is_graph_output()
            ),
        )
        for node in filter(needed.__contains__, list(graph)):
            with blaming(node):
                self._visit(node)
                self._check_results([value for value in node.outputs if value.is_graph_output()])

    def _check_results(self, results: list[ir.Value]) -> None:
        others = (v for v in results if v not in self.frames and v not in self.endings)
        if any(map(self._is_positional, others)):
            raise Declined("its result depends on a step's position or on the length")
        if any(self.frames[v].merged_after not in (None, 1) for v in results if v in self.frames):
            raise Declined("its steps are merged with an earlier axis")

    def _measures(self, node: ir.Node, value: ir.Value) -> bool:
        """Return whether the node takes only sizes from the value."""
        op, fact = op_of(node), self.facts(value)
        # Lifting a loop proves that it only counts with these.
        sized = (
            *("Reshape", "Expand", "Tile"),
            *(("Slice", "Gather") if node.inputs[0] in self.frames else ()),
        )
        is_sizes = op == "Loop" or (op in sized and value is not node.inputs[0])
        is_known = fact.symbolic is not None and not fact.is_opaque
        is_plain = value not in self.positional and value not in self.endings
        if is_sizes and is_known and is_plain:
            return op not in ("Gather", "Slice") or not self._indexes_by_length(node)
        return op == "Shape"

    def _indexes_by_length(self, node: ir.Node) -> bool:
        """Return whether a Gather or a Slice of frames uses the length other than along time."""
        time = self.frames[operand(node)].axis
        if op_of(node) == "Gather":
            is_last = self.facts(operand(node, 1)).scalar == self.steps - 1
            return not is_last or args.axis_of(self.facts, node) != time
        return any(
            not self.facts.roots(bound).isdisjoint({self.steps, *self.hidden_sizes})
            for axis, start, end, _ in args.slices(self.facts, node)
            if axis != time
            for bound in (start, end)
        )

    def _sizes_in(self, values: Iterable[ir.Value]) -> set[Expr]:
        """Return the symbols in the values' shapes and known elements."""
        numbers = (
            number
            for fact in map(self.facts, values)
            for some in (
                fact.shape,
                [fact.fill],
                None if fact.symbolic is None else fact.symbolic.flat,
            )
            for number in some or ()
        )
        return {size for n in numbers if isinstance(n, Expr) for size in self.facts.roots(n)}

    def _is_positional(self, value: ir.Value) -> bool:
        return value in self.positional or depends_on_length(self.facts, value, self.steps)

    def _spans_time(self, value: ir.Value) -> bool:
        return any(self.steps in self.facts.roots(d) for d in self.facts(value).shape or ())

    def _visit(self, node: ir.Node) -> None:
        data = {value for value in reads(node) if not self._measures(node, value)}
        timed, ended = not data.isdisjoint(self.frames), not data.isdisjoint(self.endings)
        positional = [v for v in data - self.frames.keys() if self._is_positional(v)]
        if not timed and not ended:
            return self._visit_without_frames(node, bool(positional))
        if positional:
            raise Declined(
                f"it depends, through {positional[0].name!r}, on a step's position or on the length"
            )
        ports = ports_of(self.editor, node, self._measures)
        if ended and (
            timed or (ports and ports.stepped) or any(map(self._spans_time, node.outputs))
        ):
            raise Declined("it reads how the sequence ends, so it looks ahead")
        if ended or self._takes_last_step(node):
            self.endings.update(node.outputs)
        elif ports and ports.stepped:
            self._visit_recurrence(node, ports, data)
        elif is_recurrent(node):
            self._visit_within_frames(node, data)
        else:
            found = follow_time(self.facts, node, self.frames, self.steps)
            self.frames |= dict(zip(node.outputs, found, strict=True))
        self._follow_rows(node, data)

    def _visit_without_frames(self, node: ir.Node, is_positional: bool) -> None:
        facts, outputs = self.facts, [self.facts(value) for value in node.outputs]
        if all(fact.load for fact in outputs) or not any(
            self._is_positional(value) or self._spans_time(value) for value in reads(node)
        ):
            return
        made = self._sizes_in(node.outputs)
        self.hidden_sizes |= made - self._sizes_in(reads(node))
        if made & self.hidden_sizes:
            self.positional.update(node.outputs)
        elif all(fact.fill is not None or fact.symbolic is not None for fact in outputs):
            pass  # its facts say how it depends on the length
        elif not is_positional and (axis := repeated_over_time(facts, node, self.steps)):
            self.frames[node.outputs[0]] = axis
        else:
            self.positional.update(node.outputs)

    def _takes_last_step(self, node: ir.Node) -> bool:
        op, source = op_of(node), node.inputs[0]
        if (
            op not in ("Gather", "Slice")
            or source not in self.frames
            or self.frames[source].merged_after is not None
        ):
            return False
        axis, last = self.frames[source].axis, (-1, self.steps - 1)
        if op == "Gather":
            return (
                args.axis_of(self.facts, node) == axis
                and self.facts(operand(node, 1)).scalar in last
            )
        cuts = [cut[1:] for cut in args.slices(self.facts, node) if cut[0] == axis]
        return any(
            start in last
            and step == 1
            and (end == self.steps or (isinstance(end, int) and end >= args.END))
            for start, end, step in cuts
        )

    def _follow_rows(self, node: ir.Node, data: set[ir.Value]) -> None:
        orders = {self.row_orders[value] for value in data if value in self.row_orders}
        if (
            op_of(node) == "Gather"
            and operand(node) in self.frames
            and self.facts(operand(node, 1)).load is None
        ):
            picks_rows = (
                self.facts(operand(node, 1)).rank == 1 and args.axis_of(self.facts, node) < 2
            )
            orders.add(operand(node, 1) if picks_rows else node.outputs[0])
        # With two, the rows may be in any order, and no later recurrence can keep their state.
        order = orders.pop() if len(orders) == 1 else node.outputs[0] if orders else None
        self.row_orders |= dict.fromkeys(node.outputs, order) if order is not None else {}

    def _visit_within_frames(self, node: ir.Node, data: set[ir.Value]) -> None:
        """A recurrent op may run along another axis, with time among its rows."""
        own = RecurrentNode.read(node)
        x = own.value("X")
        if (
            x is None
            or data & self.frames.keys() != {x}
            or node.inputs.count(x) > 1
            or own.layout("x").find("N") != self.frames[x].axis
            or "lengths" in own.inputs
        ):
            raise Declined("it mixes steps")
        before = self.frames[x].merged_after
        for value in filter(is_used, node.outputs):
            axis = time_axis_in(self.facts, value, self.steps)
            if before is not None and (axis or self.frames[x].axis):
                raise Declined("its steps are merged with another axis")
            self.frames[value] = TimeAxis(axis, before)

    def _visit_recurrence(self, node: ir.Node, ports: Ports, data: set[ir.Value]) -> None:
        if is_recurrent(node) and ports.steps != self.steps:
            return self._visit_within_frames(node, data)
        stepped = {p.value for p in ports.stepped if self.frames.get(p.value) == TimeAxis(p.axis)}
        if any(p.value not in stepped and self.facts(p.value).fill is None for p in ports.stepped):
            raise Declined("it steps through something other than the frames")
        if not stepped >= data & self.frames.keys() or not ports.whole.isdisjoint(self.frames):
            raise Declined("each step sees the whole sequence, so it looks ahead")
        self._check_steps(node, ports)
        for value in (port.value for port in ports.stacked):
            axis = time_axis_in(self.facts, value, self.steps)
            if args.shape_of(self.facts, value)[axis] == self.steps:
                self.frames[value] = TimeAxis(axis)
            elif is_recurrent(node):
                own = RecurrentNode.read(node)
                earlier = own.layout("y").partition("T")[0].replace("(", "").replace(")", "")
                self.frames[value] = TimeAxis(
                    axis, product(layouts.shape_for(earlier, own.output_sizes(self.facts, "Y")))
                )
            else:
                raise Declined("its steps are merged with another axis")
        self.endings.update(value for value in node.outputs if value not in self.frames)
        order = next(
            (self.row_orders[value] for value in stepped if value in self.row_orders), None
        )
        if order is not None and not made_by(self.facts.source(order), "TopK"):
            raise Declined("its rows are chosen anew in each chunk")
        self.recurrences[node] = order

    def _check_steps(self, node: ir.Node, ports: Ports) -> None:
        """Check that a recurrence takes the same steps in chunks as it does over the whole."""
        if ports.has_exit:
            raise Declined("its exit depends on the data, and the next chunk would start it again")
        if not ports.runs_forwards:
            raise Declined("it runs backwards, so it looks ahead")
        if is_recurrent(node):
            if RecurrentNode.read(node).array(self.facts, "lengths") is not None:
                raise Declined("its constant lengths would start again in each chunk")
            if not node.domain:
                raise Declined("it could not be rewritten")
        elif op_of(node) in ("Loop", "Scan"):
            if any(depends_on_length(self.facts, value, self.steps) for value in ports.whole):
                raise Declined("its steps depend on the length")
            if any(p.value.producer() is not node or not p.adds_axis for p in ports.stacked):
                raise Declined(
                    "it stays a loop, and collects its results other than as scan outputs"
                )

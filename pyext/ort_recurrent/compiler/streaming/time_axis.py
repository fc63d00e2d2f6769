"""Prove that a node treats each step of a sequence on its own."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.nodes import Declined, op_of, operand, operands, subgraphs
from ort_recurrent.compiler.graph.symbols import AllPositive, Expr, Int, product
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.axes import Kept, Merged
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.reshaping import Reshaping
from ort_recurrent.compiler.ops.table import MOVES, record_of


@dataclass(frozen=True)
class TimeAxis:
    axis: int
    # If a Reshape has merged time with other axes: the number of entries that come before it.
    merged_after: Int | None = None


def time_axis_in(facts: Facts, value: ir.Value, steps: Expr) -> int:
    shape = args.shape_of(facts, value)
    axes = [i for i, dim in enumerate(shape) if steps in facts.roots(dim)]
    if len(axes) != 1:
        raise Declined("its result does not have exactly one entry for each step")
    return axes[0]


def depends_on_length(facts: Facts, value: ir.Value, steps: Expr) -> bool:
    """Return whether a value that holds no frames would still differ with the chunk."""
    fact = facts(value)
    numbers = [fact.fill] if fact.symbolic is None else list(fact.symbolic.flat)
    numbers += [v for n in numbers if isinstance(n, AllPositive) for v in n.values]
    numbers += list(fact.shape or ()) if fact.fill is None else []
    return any(isinstance(n, Expr) and steps in facts.roots(n) for n in numbers)


def repeated_over_time(facts: Facts, node: ir.Node, steps: Expr) -> TimeAxis | None:
    """Return the axis along which an Expand or a Tile repeats one entry for each step."""
    if op_of(node) not in ("Expand", "Tile"):
        return None
    before, after = facts(operand(node)).shape, facts(node.outputs[0]).shape
    if before is None or after is None or steps not in after:
        return None
    axis = time_axis_in(facts, node.outputs[0], steps)
    return TimeAxis(axis) if ((1,) * len(after) + before)[axis - len(after)] == 1 else None


def check_fits_any_length(facts: Facts, node: ir.Node, axes: Iterable[int]) -> None:
    """Check that its constants broadcast along these axes of time, counted from the back."""
    for value, axis in itertools.product(operands(node), axes):
        shape = facts(value).shape or ()
        if facts(value).load and -axis <= len(shape) and shape[axis] != 1:
            raise Declined(
                f"{value.name!r} has entries for a fixed number of frames; "
                "export the model with a free axis of time"
            )


def follow_time(
    facts: Facts, node: ir.Node, frames: dict[ir.Value, TimeAxis], steps: Expr
) -> list[TimeAxis]:
    """Return where time is in each output, given where it is in some inputs; or raise Declined."""
    if subgraphs(node):
        raise Declined("it reads the frames inside a graph of its own")
    record = record_of(facts, node)
    if isinstance(record, Reshaping) and frames.keys().isdisjoint(node.inputs[1:]):
        return [_after_reshape(facts, record, frames[operand(node)], steps)]
    given = {index: frames[value] for index, value in enumerate(node.inputs) if value in frames}
    uses = {record.axes(index)[time.axis] for index, time in given.items()}
    if not all(isinstance(use, Kept) for use in uses):
        raise Declined("it mixes steps")
    if isinstance(record, Elementwise):
        index, time = next(iter(given.items()))
        check_fits_any_length(facts, node, [time.axis - record.input_rank(index)])
    found = [time_axis_in(facts, value, steps) for value in node.outputs]
    if uses != set(map(Kept, found)):
        raise Declined("it moves values between steps")
    axis, shapes = found[0], [args.shape_of(facts, value) for value in node.outputs]

    merged_after, *others = {time.merged_after for time in given.values()}
    if merged_after is not None or others:
        # Merged steps stay in their order if the axes up to theirs stay where they are.
        heads = {shape[: axis + 1] for shape in shapes}
        heads |= {record.input_shape(index)[: time.axis + 1] for index, time in given.items()}
        if others or len(heads) > 1 or (op_of(node) in MOVES and axis > 0):
            raise Declined("its steps are merged with another axis")
    elif any(shape[axis] != steps for shape in shapes):
        raise Declined("it changes the number of steps")
    return [TimeAxis(axis, merged_after)] * len(found)


def _after_reshape(facts: Facts, record: Reshaping, time: TimeAxis, steps: Expr) -> TimeAxis:
    """Return where time is after a reshape, which may merge it with other axes or take it out."""
    earlier = time.merged_after
    if earlier is None:
        earlier = product(record.input_shape()[: time.axis])
    axis, use = time_axis_in(facts, record.node.outputs[0], steps), record.locate(steps, earlier)
    if use not in (Kept(axis), Merged(axis, earlier)):
        raise Declined("it moves values between steps")
    return TimeAxis(axis, earlier if isinstance(use, Merged) else None)

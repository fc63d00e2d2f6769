"""Drop moves that change nothing, shorten chains of them, and turn Gathers into views."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.fact import Array
from ort_recurrent.compiler.graph.geometry import END
from ort_recurrent.compiler.graph.symbols import product
from ort_recurrent.compiler.program.instructions import moves
from ort_recurrent.compiler.program.instructions.control import Choose
from ort_recurrent.compiler.program.instructions.elementwise import Cast
from ort_recurrent.compiler.program.instructions.moves import Gather
from ort_recurrent.compiler.program.instructions.resizing import Expand, Reshape
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import BOOL, INT64, Instruction, Register

# Exports stack up a few moves. The limit keeps a very long chain from costing its square.
LONGEST_CHAIN = 8


def only_reshapes(instruction: Instruction) -> bool:
    """Return whether it is sure to keep every element, in the same order."""
    match instruction.operation:
        case Reshape() | Expand() | moves.Squeeze() | moves.Unsqueeze() | moves.Transpose():
            before, after = instruction.reads[0].shape, instruction.result.shape
        case _:
            return False
    if before is None or after is None or product(before) != product(after):
        return False
    if isinstance(instruction.operation, moves.Transpose):
        moved = [axis for axis in instruction.operation.axes if before[axis] != 1]
        return moved == sorted(moved)
    return product(before) != 0


def _reshaped_from(register: Register) -> Iterator[Register]:
    """Yield the earlier registers that have the same elements in order, nearest first."""
    for _ in range(LONGEST_CHAIN):
        if not register.instruction or not only_reshapes(register.instruction):
            return
        register = register.instruction.reads[0]
        yield register


def drop_identity(b: Rewriter, instruction: Instruction) -> Register | None:
    result = instruction.result
    for earlier in _reshaped_from(result):
        if earlier.shape == result.shape:
            return earlier
    match instruction.operation, instruction.reads:
        case moves.Slice(step=step), [x, *_] if step > 0 and x.shape == result.shape:
            return x
        case moves.Pad(borders=borders), [x, *_]:
            return None if any(border.before or border.after for border in borders) else x
        case Cast(to), [x] if to == x.type:
            return x
        case Cast(to), [x] if isinstance(x.operation, Cast) and x.instruction:
            (first,) = x.instruction.reads  # a bool is 0 or 1 in every type
            return b.cast(first, ir.DataType(to)) if first.type == BOOL else None
        case moves.Concat(), [x]:
            return x
        case Choose(), [condition, if_true, if_false]:
            if condition.constant is not None and condition.constant.size == 1:
                return if_true if condition.constant.item() else if_false
    return None


def merge_moves(b: Rewriter, instruction: Instruction) -> Register | None:
    inner = instruction.reads[0].instruction if instruction.reads else None
    if inner is None or inner.result.shape is None:
        return None
    match instruction.operation, inner.operation:
        case moves.Transpose(second), moves.Transpose(first):
            return b.transpose(inner.reads[0], [first[axis] for axis in second])
        case moves.Slice() as second_slice, moves.Slice() as first_slice:
            if len(instruction.reads) == len(inner.reads) == 1:
                return _merge_slices(b, inner.reads[0], first_slice, second_slice)
        case Reshape(), _ if only_reshapes(instruction) and only_reshapes(inner):
            # A Reshape may have to copy, and the copy should then serve all of its readers.
            shape = instruction.result.fixed_shape
            if shape is not None and b.has_one_reader(inner.result):
                return b.reshape(inner.reads[0], shape)
    return None


def _slice_range(b: Rewriter, x: Register, axis: int, picked: range) -> Register:
    """Slice out indices that are all within the axis."""
    end = picked[-1] + (1 if picked.step > 0 else -1)
    step = picked.step if len(picked) > 1 else (1 if picked.step > 0 else -1)
    return b.slice(x, axis, picked[0], end if end >= 0 else -END, step)


def _merge_slices(
    b: Rewriter, x: Register, first: moves.Slice, second: moves.Slice
) -> Register | None:
    size = x.shape[first.axis] if x.shape and first.axis == second.axis else None
    if not isinstance(size, int):
        return None
    outer = first.indices(size)
    inner = second.indices(len(outer))
    if not inner:
        return None
    step = outer.step * inner.step
    start = outer[inner.start]
    return _slice_range(b, x, first.axis, range(start, start + step * len(inner), step))


def gather_by_view(b: Rewriter, instruction: Instruction) -> Register | None:
    """Make a view of a Gather whose constant indices are evenly spaced.

    [2, 4, 6] is a Slice. [[0, 1, 2], [2, 3, 4]], which is how an unfold is exported, is a Window.
    """
    if not isinstance(instruction.operation, Gather):
        return None
    (table, given), axis = instruction.reads, instruction.operation.axis
    if given.constant is None or given.type != INT64 or not given.constant.size or not table.shape:
        return None
    indices, size = given.constant.astype(np.int64), table.shape[axis]
    if indices.size == 1:
        # An index out of range leaves nothing for the Squeeze, which fails as the Gather would.
        index = min(indices.item(), END - 1)
        view = b.squeeze(b.slice(table, axis, index, END if index == -1 else index + 1), [axis])
    elif isinstance(size, int) and -size <= indices.min() and indices.max() < size:
        grid = np.squeeze(np.where(indices < 0, indices + size, indices))
        steps, first = _steps(grid), int(grid.flat[0])
        if len(steps) == 1 and steps[0]:
            view = _slice_range(
                b, table, axis, range(first, first + steps[0] * len(grid), steps[0])
            )
        elif len(steps) == 2 and min(steps) > 0:
            view = _windows(b, b.slice(table, axis, first, int(grid.max()) + 1), axis, grid, steps)
        else:
            return None
    else:
        return None
    unit_axes = [axis + i for i, length in enumerate(indices.shape) if length == 1]
    return b.unsqueeze(view, unit_axes) if unit_axes else view


def _steps(grid: Array) -> list[int]:
    """Return how much the indices grow along each axis, or nothing if that varies."""
    steps = [np.unique(np.diff(grid, axis=axis)) for axis in range(grid.ndim)]
    return [int(step[0]) for step in steps] if all(len(step) == 1 for step in steps) else []


def _windows(b: Rewriter, x: Register, axis: int, grid: Array, steps: list[int]) -> Register:
    assert x.rank is not None
    # Either axis could run through a window. The shorter is the one that a Conv could take over.
    within = int(np.argmin(grid.shape))
    windows = b.window(x, axis, grid.shape[within], steps[1 - within], steps[within])
    order = list(range(x.rank))
    order.insert(axis + within, x.rank)
    return b.transpose(windows, order)

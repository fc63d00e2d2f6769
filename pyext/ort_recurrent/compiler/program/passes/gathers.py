"""Make views of Gathers whose constant indices are evenly spaced.

[2, 4, 6] is a Slice. [[0, 1, 2], [2, 3, 4]], which is how an unfold is exported, is a Window.
"""

import numpy as np

from ort_recurrent.compiler.graph.geometry import END
from ort_recurrent.compiler.program.instructions.moves import Gather
from ort_recurrent.compiler.program.passes.needless_moves import slice_range
from ort_recurrent.compiler.program.passes.rewriter import Rewriter
from ort_recurrent.compiler.program.registers import INT64, Array, Instruction, Register


def gather_by_view(b: Rewriter, instruction: Instruction) -> Register | None:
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
            view = slice_range(b, table, axis, range(first, first + steps[0] * len(grid), steps[0]))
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

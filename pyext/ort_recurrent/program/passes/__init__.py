"""Passes from program to program, a pass a file, and their order.

A pass changes the program in place. It keeps every output to rounding, NaN and infinity included.
"""

from ort_recurrent.program.passes.common_subexpressions import share_common_subexpressions
from ort_recurrent.program.passes.dead_code import drop_dead_code
from ort_recurrent.program.ports import Program


def optimize(program: Program) -> Program:
    """Run every pass on a program whose ports are complete, and return it."""
    drop_dead_code(program)
    share_common_subexpressions(program)
    return program

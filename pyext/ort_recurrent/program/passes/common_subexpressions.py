"""Compute each value once, and hold each constant once."""

import hashlib
from collections.abc import Hashable

from ort_recurrent.program.instructions import Register
from ort_recurrent.program.ports import Program


def share_common_subexpressions(program: Program) -> None:
    replacements: dict[Register, Register] = {}
    constants: dict[Hashable, Register] = {}
    for register in program.inputs():
        if (array := register.constant) is not None:
            digest = hashlib.sha256(array.tobytes()).digest()
            content = register.type, array.dtype, array.shape, digest
            replacements[register] = constants.setdefault(content, register)

    computed: dict[Hashable, list[Register]] = {}
    kept = []
    for instruction in program.instructions:
        instruction.replace_operands(replacements)
        # Shared by two branches, an instruction runs even if neither is taken, and must not fail.
        branch = instruction.branch if instruction.operation.can_fail else None
        # The text tells 0.0 from -0.0, which compare equal.
        key = repr(instruction.operation), tuple(instruction.operands), branch
        if key in computed:
            replacements.update(zip(instruction.results, computed[key], strict=True))
        else:
            computed[key] = instruction.results
            kept.append(instruction)
    program.instructions = kept
    program.replace_results(replacements)

"""Drop what nothing needs, and compute or hold each value only once."""

import hashlib
from collections.abc import Hashable

from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Register


def drop_dead_code(program: Program) -> None:
    next_values = {edge.state: edge.next for edge in program.back_edges}
    live: set[Register] = set()
    pending = program.results()
    while pending:
        register = pending.pop()
        if register not in live:
            live.add(register)
            if register.instruction:
                pending += register.instruction.reads
            elif register in next_values:
                pending.append(next_values[register])
    program.instructions = [i for i in program.instructions if not live.isdisjoint(i.results)]
    program.back_edges = [edge for edge in program.back_edges if edge.state in live]
    program.keyed_inputs = [register for register in program.keyed_inputs if register in live]
    # One sliced input must stay, to give the number of steps.
    sliced = [port for port in program.sliced_inputs if port.register in live]
    program.sliced_inputs = sliced or program.sliced_inputs[:1]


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

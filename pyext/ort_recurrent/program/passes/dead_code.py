"""Drop the instructions, states and sliced inputs that neither an output nor the exit needs."""

from ort_recurrent.program.instructions import Register
from ort_recurrent.program.ports import Program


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

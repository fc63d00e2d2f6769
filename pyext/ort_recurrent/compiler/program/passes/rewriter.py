"""The walk that most passes share, which offers each instruction to a list of rules."""

from collections import Counter, defaultdict
from collections.abc import Callable
from enum import IntEnum

from ort_recurrent.compiler.program.builder import Builder, Operand
from ort_recurrent.compiler.program.instructions.control import FirstStep
from ort_recurrent.compiler.program.instructions.moves import ShapeOf
from ort_recurrent.compiler.program.instructions.resizing import Resizing
from ort_recurrent.compiler.program.passes.cleanup import drop_dead_code
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction, Operation, Register


class Changes(IntEnum):
    """How often a value changes. No rule should make work run more often than it did."""

    PLAN = 0  # once a plan: from constants, keyed inputs and shapes
    CALL = 1
    CHUNK = 2  # from sliced inputs, for many steps at once
    STEP = 3  # from a state


class Rewriter(Builder):
    """A builder that adds instructions just before the one on offer, and knows who reads what."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._readers = Counter(program.reads())
        self._uses: defaultdict[Register, set[tuple[Operation, int]]] = defaultdict(set)
        self._first_readers: defaultdict[Register, list[Instruction]] = defaultdict(list)
        for instruction in program.instructions:
            for position, operand in enumerate(instruction.reads):
                self._uses[operand].add((instruction.operation, position))
                self._first_readers[operand].append(instruction)
        self._leaving = {*program.results(), *(edge.next for edge in program.back_edges)}
        self._changes = dict.fromkeys(program.keyed_inputs, Changes.PLAN)
        self._changes |= {port.register: Changes.CHUNK for port in program.sliced_inputs}
        self._changes |= {edge.state: Changes.STEP for edge in program.back_edges}

    def has_one_reader(self, register: Register) -> bool:
        return self._readers[register] == 1

    def has_one_use(self, weights: Register) -> bool:
        """Return whether all that read the weights do the same with them.

        A rule then makes the same new weights for each, which end up shared, and the old ones go.
        """
        return len(self._uses[weights]) <= 1

    def readers_of(self, register: Register) -> list[Instruction]:
        """Return what reads the result of the instruction on offer, or of a later one."""
        return self._first_readers[register]

    def leaves_program(self, register: Register) -> bool:
        """Return whether the register is an output or the next value of a state."""
        return register in self._leaving

    def changes(self, register: Register) -> Changes:
        return self._changes.get(
            register, Changes.CALL if register.constant is None else Changes.PLAN
        )

    def add_instruction(self, operation: Operation, *operands: Operand | None) -> Instruction:
        instruction = super().add_instruction(operation, *operands)
        self._readers.update(instruction.reads)
        self._note_changes(instruction)
        return instruction

    def keep(self, instruction: Instruction) -> None:
        self.program.instructions.append(instruction)
        self._note_changes(instruction)

    def replace(self, instruction: Instruction, new: Register) -> list[Instruction]:
        """Give ``new`` the instruction's readers, and return the instructions that are now dead."""
        self._readers[new] += self._readers.pop(instruction.result, 0)
        unread = [instruction]
        for each in unread:  # which grows
            for register in each.reads:
                self._readers[register] -= 1
                maker = register.instruction
                if maker and not any(self._readers[result] for result in maker.results):
                    unread.append(maker)
        return unread

    def _note_changes(self, instruction: Instruction) -> None:
        data = instruction.reads
        if isinstance(instruction.operation, ShapeOf | FirstStep):
            data = []
        elif isinstance(instruction.operation, Resizing):
            data = data[:1]
        changes = max(map(self.changes, data), default=Changes.PLAN)
        self._changes.update(dict.fromkeys(instruction.results, changes))


# Returns a register with the value of the instruction's one result, or None to leave it.
Rule = Callable[[Rewriter, Instruction], Register | None]


def rewrite(program: Program, *rules: Rule) -> bool:
    """Replace each instruction by what the first willing rule gives. Return whether any did.

    A result whose rank is unknown may come from shapes that do not fit. It is left as it is.
    """
    b = Rewriter(program)
    instructions, program.instructions = program.instructions, []
    replacements: dict[Register, Register] = {}
    for instruction in instructions:
        instruction.replace_operands(replacements)
        old, first_added = instruction.result, len(program.instructions)
        offers = (rule(b, instruction) for rule in rules if old.shape is not None)
        new = next(filter(None, offers), None)
        if new is None:
            b.keep(instruction)
            continue
        if new.instruction in program.instructions[first_added:]:
            b.is_in_branch = instruction.branch is not None
            b.declare(new, old.shape)
        replacements[old] = new
        dropped = reversed(b.replace(instruction, new))
        origins = tuple(dict.fromkeys(name for each in dropped for name in each.origins))
        for added in program.instructions[first_added:]:
            added.origins, added.branch = origins, instruction.branch
    program.replace_results(replacements)
    drop_dead_code(program)
    return bool(replacements)

"""Compiling nodes into a program. Each op's record has its instructions."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from ort_recurrent._core import MAX_KEYED_COUNT, MAX_KNOWN_COUNT, MAX_RANK
from ort_recurrent.compiler.graph.fact import INTEGERS, Array, Fact, FactSource
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    describe,
    is_used,
    label,
    op_of,
    operands,
)
from ort_recurrent.compiler.graph.symbols import Expr, Int
from ort_recurrent.compiler.ops.arguments import UnknownRank
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.emitter import Emitter
from ort_recurrent.compiler.ops.table import ops_of_kind, record_of
from ort_recurrent.compiler.ops.wrapping import cannot_wrap
from ort_recurrent.compiler.program.instructions.control import FirstStep
from ort_recurrent.compiler.program.instructions.elementwise import Cast
from ort_recurrent.compiler.program.instructions.moves import Gather, Move, ShapeOf
from ort_recurrent.compiler.program.instructions.resizing import Resizing, SizeOf
from ort_recurrent.compiler.program.limits import check_instruction, check_program
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.ports import LastOutput, Program
from ort_recurrent.compiler.program.registers import (
    BOOL,
    FLOAT,
    INT64,
    TENSOR_TYPES,
    Register,
    Source,
    as_held,
)

_ELEMENTWISE = ops_of_kind(Elementwise) | {"Identity"}
_SIZE_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "FloorDiv", "Mod", "FMod", "Min", "Max")


class Compiler(Emitter):
    """Lowers nodes into one program, and keeps track of the register that holds each value.

    Bind the ports, `lower` the nodes in order, add the outputs to `program`, then `finish`.
    """

    def __init__(
        self,
        facts: FactSource,
        is_inside: Callable[[ir.Value], bool],
        outside: Callable[[ir.Value], ir.Value | Array] = lambda value: value,
        takes_steps: bool = False,
    ) -> None:
        """Start a program. ``outside`` supplies values that are not inside, and so never change."""
        super().__init__()
        self.facts, self.takes_steps = facts, takes_steps
        self._is_inside, self._outside = is_inside, outside
        self._registers: dict[ir.Value, Register | Declined] = {}
        self._outside_values: dict[Register, ir.Value] = {}
        self._of_any_rank: set[ir.Value] = set()  # which only elementwise ops may read
        self._not_from_scalars: set[ir.Value] = set()  # saves following them back again
        self._branches: set[ir.Graph] = set()
        # For each free size, a value and its axis from which the program can read it.
        self._places: ChainMap[Int, tuple[ir.Value, int]] = ChainMap()

    # Ports and results

    def bind_input(self, value: ir.Value, source: Source) -> Register:
        """Make ``value`` an input that the caller will slice or carry."""
        if isinstance(source, ir.Value) and self.is_from_declared_scalars(source):
            self._of_any_rank.add(value)
        fact = self._checked(value)
        assert fact.dtype is not None
        return self.bind(value, self.input(source, fact.dtype, fact.shape))

    def bind(self, value: ir.Value, register: Register) -> Register:
        self._registers[value] = self.declare(register, self._checked(value).shape)
        self.may_measure([value])
        return register

    def forget(self, values: Iterable[ir.Value]) -> None:
        """Undo the lowering of values, so that they can come from outside."""
        for value in values:
            self._registers.pop(value, None)

    def may_measure(self, values: Iterable[ir.Value]) -> None:
        """Let the program take sizes from these values, even if it has no other use for them."""
        for value in values:
            fact = self.facts(value)
            if fact.dtype in TENSOR_TYPES and len(fact.shape or ()) <= MAX_RANK:
                for axis, size in enumerate(fact.shape or ()):
                    if isinstance(size, Expr):
                        self._places.setdefault(size, (value, axis))

    @contextlib.contextmanager
    def with_facts(self, facts: FactSource) -> Iterator[None]:
        """Lower nodes under other facts, such as those of one step. No size is kept from them."""
        saved = self.facts, self._places
        self.facts, self._places = facts, ChainMap()
        try:
            yield
        finally:
            self.facts, self._places = saved

    def finish(self) -> Program:
        program = optimize(self.program)
        check_program(program)
        return program

    # Nodes

    def lower(self, node: ir.Node) -> None:
        """Add a node's instructions. A refusal is raised only once its results are read."""
        computed = [
            value
            for value in node.outputs
            if self.facts.source(value) is value and self.facts(value).load is None
        ]
        if not computed:
            return
        first = len(self.program.instructions)
        try:
            record = record_of(self.facts, node)
            if reason := record.why_slower(self.takes_steps):
                raise record.declined(reason)
            lowered = record.lower(self)
            results = [lowered] if isinstance(lowered, Register) else lowered
            pairs = zip(results, node.outputs, strict=False)
            results = [record.narrowed(self, r, self.facts(value).dtype) for r, value in pairs]
            new = {result for each in self.program.instructions[first:] for result in each.results}
            for result, value in zip(results, node.outputs, strict=False):
                if result in new and value in computed and value not in self._registers:
                    self.declare(result, self.facts(value).shape)
            for instruction in self.program.instructions[first:]:
                check_instruction(instruction, describe(node))
                instruction.origins = instruction.origins or (label(node),)
        except Declined as declined:
            self._registers |= {v: declined for v in computed if v not in self._registers}
            return
        for index, value in enumerate(node.outputs):
            if value not in computed or value in self._registers:
                continue
            if index >= len(results):
                reason = f"output {index} of {describe(node)} cannot be compiled"
                self._registers[value] = Declined(reason)
                continue
            self._registers[value] = results[index]
            if op_of(node) in _ELEMENTWISE:
                self._of_any_rank.add(value)
            self.may_measure([value])

    def branch(self, graph: ir.Graph) -> list[Register]:
        self._branches.add(graph)
        # What a branch computes is not there to be measured when the other is taken.
        outer, self._places = self._places, self._places.new_child()
        was_in_branch, self.is_in_branch = self.is_in_branch, True
        first = len(self.program.instructions)
        try:
            for node in graph:
                self.lower(node)
            return [self[value] for value in graph.outputs]
        finally:
            self._places, self.is_in_branch = outer, was_in_branch
            for instruction in self.program.instructions[first:]:
                if instruction.branch is None:
                    instruction.branch = graph

    # Values

    def _checked(self, value: ir.Value) -> Fact:
        fact = self.facts(value)
        if fact.dtype not in TENSOR_TYPES:
            kind = "not a tensor of a known type" if fact.dtype is None else fact.dtype.name.lower()
            raise Declined(f"{value.name!r} is {kind}, and programs work in float32")
        if fact.rank is None and not self._may_have_any_rank(value):
            raise UnknownRank(value)
        if (fact.rank or 0) > MAX_RANK:
            raise Declined(f"the rank of {value.name!r} is above {MAX_RANK}")
        return fact

    def _may_have_any_rank(self, value: ir.Value) -> bool:
        source = self.facts.source(value)
        if _may_be_a_setting(value, self.facts(value)) or source in self._of_any_rank:
            return True
        return self.is_from_declared_scalars(source)

    def is_from_declared_scalars(self, value: ir.Value) -> bool:
        """Return whether its rank is unknown only because ORT lets such inputs have any shape."""
        if self.facts(value).rank is not None:
            return False
        pending, seen = [value], set()
        while pending:
            each = self.facts.source(pending.pop())
            if each in seen or self.facts(each).rank is not None or _is_declared_scalar(each):
                continue
            seen.add(each)
            node = each.producer()
            if node is None or op_of(node) not in _ELEMENTWISE or each in self._not_from_scalars:
                self._not_from_scalars.add(value)
                return False
            pending += operands(node)
        return True

    def __getitem__(self, value: ir.Value) -> Register:
        source = value if value in self._registers else self.facts.source(value)
        found = self._registers.get(source)
        if isinstance(found, Register):
            self._checked(value)
            return found
        with contextlib.suppress(Declined):
            return self._from_sizes(value)
        if found is not None:
            raise found.with_traceback(None)
        fact = self._checked(value)
        assert fact.dtype is not None
        if (constant := self.facts.constant(source)) is not None:
            register = self.constant(as_held(constant))
        elif self._is_inside(source) or source.graph in self._branches:
            raise Declined(f"{value.name!r} is carried in a form that a program cannot hold")
        else:
            register = self.input(lambda: self._outside(source), fact.dtype, fact.shape)
            self._outside_values[register] = source
            self.may_measure([source])
        self._registers[source] = register
        return register

    def _from_sizes(self, value: ir.Value) -> Register:
        """Compute shape arithmetic from what the facts say it comes to."""
        fact = self.facts(value)
        if fact.dtype not in INTEGERS or fact.symbolic is None or not _is_from_sizes(fact):
            raise Declined(f"{value.name!r} is not known in advance")
        elements = [self.integer(element) for element in fact.symbolic.flat]
        joined = elements[0] if len(elements) == 1 else self.concat(elements, 0)
        if not all(cannot_wrap(element, fact.dtype) for element in fact.symbolic.flat):
            joined = self.cast(joined, fact.dtype)
        return joined if fact.rank == 1 else self.reshape(joined, fact.symbolic.shape)

    def axis_of_size(self, size: Int) -> SizeOf | None:
        if size not in self._places:
            return None
        value, axis = self._places[size]
        return SizeOf(self[value], axis)

    def known(self, value: ir.Value) -> Register:
        with contextlib.suppress(Declined):
            return self._from_sizes(value)
        register = self[value]
        inputs = _inputs_behind(register)
        if inputs is None or (inputs and not self._follows_positions(register, inputs)):
            raise Declined(f"{value.name!r} is not known in advance")
        self._key(inputs)
        return register

    def _follows_positions(self, register: Register, inputs: list[Register]) -> bool:
        """Return whether it is arithmetic on a few integers that the model takes, such as offsets.

        The planner treats those as sizes, so one plan serves for all their values.
        """
        values = [self._outside_values.get(each) for each in inputs]
        are_given = all(value is not None and value.is_graph_input() for value in values)
        are_few = all(math.prod(each.fixed_shape or ()) <= MAX_KEYED_COUNT for each in inputs)
        are_sized = all(each.shape is None or each.fixed_shape is not None for each in inputs)
        is_plain = are_given and are_few and are_sized and not self.takes_steps
        return is_plain and all(map(_keeps_formulas, _registers_behind(register)))

    def _key(self, inputs: list[Register]) -> None:
        keyed = self.program.keyed_inputs
        keyed += [each for each in inputs if each not in keyed]

    def condition(self, value: ir.Value) -> Register:
        register = self[value]
        inputs = _inputs_behind(register)
        if inputs is None or not all(map(self._can_be_keyed, inputs)):
            raise Declined(f"the condition {value.name!r} depends on the data")
        self._key(inputs)
        return register

    def _can_be_keyed(self, register: Register) -> bool:
        """Return whether an input takes so few values that each may have a plan of its own."""
        value = self._outside_values.get(register)
        if value is None or math.prod(register.fixed_shape or ()) > MAX_KEYED_COUNT:
            return False
        return register.type == BOOL or (register.type != FLOAT and _is_only_matched(value))


def _is_from_sizes(fact: Fact) -> bool:
    """Return whether a value is shape arithmetic, which the program computes and never takes in."""
    return fact.symbolic is not None and not fact.is_opaque


def _may_be_a_setting(value: ir.Value, fact: Fact) -> bool:
    """Return whether a value may be an input declared as a scalar, or a test on one."""
    return fact.dtype == BOOL or (_is_declared_scalar(value) and fact.dtype in INTEGERS)


def _is_declared_scalar(value: ir.Value) -> bool:
    return value.is_graph_input() and value.shape is not None and not len(value.shape)


def _is_only_matched(value: ir.Value) -> bool:
    """Return whether an input is read as a sample rate is, and not as a counter."""
    return value.is_graph_input() and all(op_of(node) == "Equal" for node in value.consumers())


def _registers_behind(register: Register) -> Iterator[Register]:
    """Yield the register, and those whose elements it comes from."""
    seen, pending = set(), [register]
    while pending:
        register = pending.pop()
        if register in seen:
            continue
        seen.add(register)
        yield register
        if register.instruction and not isinstance(register.operation, ShapeOf | FirstStep):
            pending += register.instruction.reads


def _inputs_behind(register: Register) -> list[Register] | None:
    """Return the inputs whose elements a register comes from, other than constants.

    None if a value on the way may be too large for the planner to compute.
    """
    inputs = []
    for each in _registers_behind(register):
        shape = () if each.shape is None else each.fixed_shape
        if shape is None or math.prod(shape) > MAX_KNOWN_COUNT:
            return None
        if each.instruction is None and each.constant is None:
            inputs.append(each)
    return inputs


def _keeps_formulas(register: Register) -> bool:
    """Return whether the planner can work out the register from integers that are formulas."""
    operation = register.operation
    if register.type != INT64:
        return False
    if isinstance(operation, Gather) and register.instruction:
        table, index = register.instruction.reads
        return table.fixed_shape is not None and index.constant is not None and index.rank == 0
    if operation is None or operation.name in _SIZE_ARITHMETIC or operation == Cast(INT64):
        return True
    return isinstance(operation, Move | ShapeOf | Resizing)


def compile_nodes(
    facts: FactSource,
    nodes: Sequence[ir.Node],
    results: Sequence[ir.Value],
    measurable: Iterable[ir.Value] = (),
) -> Program:
    """Return a program that runs the nodes once and gives ``results``, or raise Declined.

    Shape arithmetic need not be among the nodes, if its sizes are those of values that the nodes
    read or make, or of ``measurable``.
    """
    inside = set(nodes)
    compiler = Compiler(
        facts, lambda value: value.producer() in inside or _is_from_sizes(facts(value))
    )
    compiler.may_measure(measurable)
    for node in nodes:
        compiler.lower(node)
    compiler.program.outputs = [LastOutput(compiler[v], type=facts(v).dtype) for v in results]
    for value in results:
        if facts(value).rank is None and not compiler.is_from_declared_scalars(value):
            raise Declined(f"the rank of {value.name!r} is not known")
    return compiler.finish()


def why_not_compiled(
    facts: FactSource, nodes: Sequence[ir.Node], measurable: Iterable[ir.Value] = ()
) -> dict[ir.Node, str]:
    """Return the reason for each of the nodes that a program cannot take.

    The others can be compiled together, with the results of these as inputs.
    """
    reasons: dict[ir.Node, str] = {}
    left_out: set[ir.Value] = set()
    made = {value for node in nodes for value in node.outputs}

    def is_inside(value: ir.Value) -> bool:
        return value not in left_out and (value in made or _is_from_sizes(facts(value)))

    compiler = Compiler(facts, is_inside)
    compiler.may_measure(measurable)
    for node in nodes:
        compiler.lower(node)
        try:
            for value in filter(is_used, node.outputs):
                if facts(value).load is None:
                    compiler[value]
        except Declined as declined:
            reasons[node] = str(declined)
            left_out.update(node.outputs)
            compiler.forget(node.outputs)
    return reasons

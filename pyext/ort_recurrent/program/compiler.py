"""Compiling nodes into a program. `lowerings` has the rule for each op."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ort_recurrent.analysis.fact import INTEGERS, Array, Fact
from ort_recurrent.analysis.facts import Facts
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.editing.editor import Editor
from ort_recurrent.graph.nodes import Declined, describe, op_of
from ort_recurrent.graph.symbols import Int
from ort_recurrent.program.stored import Instruction, Program, Register

MAX_RANK = 8
MAX_INSTRUCTIONS = 65536
REGISTER_TYPES = (ir.DataType.FLOAT, ir.DataType.BOOL, *INTEGERS)

Lowering = Callable[["Compiler", ir.Node], Register | Sequence[Register]]
SizePlaces = dict[Int, tuple[ir.Value, int]]


def measurable_sizes(facts: Facts, values: Iterable[ir.Value]) -> SizePlaces:
    """Return the first of the values, and its axis, at which a program can read each size."""
    sizes: SizePlaces = {}
    for value in values:
        if facts(value).dtype in REGISTER_TYPES:
            for axis, dim in enumerate(facts(value).shape or ()):
                sizes.setdefault(dim, (value, axis))
    return sizes


class Compiler:
    def __init__(
        self,
        editor: Editor,
        lowerings: Mapping[str, Lowering],
        is_inside: Callable[[ir.Value], bool],
        outside: Callable[[ir.Value], ir.Value | Array],
    ) -> None:
        """Values for which ``is_inside`` fails are invariant inputs, which ``outside`` supplies."""
        self.editor, self.facts = editor, editor.facts
        self.program = Program()
        # Where a size that is not fixed can be read at run time.
        self.measurable: ChainMap[Int, tuple[ir.Value, int]] = ChainMap()
        self._lowerings, self._is_inside, self._outside = lowerings, is_inside, outside
        self._registers: dict[ir.Value, Register | Declined] = {}

    def bind(self, value: ir.Value, register: Register, measurable: bool = True) -> None:
        self._check(value)
        self._registers[value] = register
        if measurable:
            self.may_measure(value)

    def may_measure(self, value: ir.Value) -> None:
        for size, place in measurable_sizes(self.facts, [value]).items():
            self.measurable.setdefault(size, place)

    def _check(self, value: ir.Value) -> None:
        fact = self.facts(value)
        if fact.dtype not in REGISTER_TYPES:
            kind = "not a tensor of a known type" if fact.dtype is None else fact.dtype.name.lower()
            raise Declined(f"{value.name!r} is {kind}, and programs work in float32")
        if fact.rank is None or fact.rank > MAX_RANK:
            raise Declined(f"the rank of {value.name!r} is not known, or is above {MAX_RANK}")

    def __getitem__(self, value: ir.Value) -> Register:
        if value not in self._registers:
            self._check(value)
            source = self.facts.source(value)
            if source in self._registers:
                return self[source]
            if self._is_inside(source):
                raise Declined(f"{value.name!r} is carried in a form that a program cannot hold")
            constant = self.facts.constant(source) if self.facts(source).dtype in INTEGERS else None
            is_exact = constant is not None and bool(np.all(np.abs(constant.astype(float)) < 2**24))
            self._registers[value] = self._registers[source] = Register(
                source=lambda: self._outside(source), is_exact=is_exact
            )
        found = self._registers[value]
        if isinstance(found, Declined):
            raise Declined(*found.args)
        return found

    def constant(self, values: Array | float) -> Register:
        return Register.of(
            values if isinstance(values, np.ndarray) else np.array(values, np.float32)
        )

    def emit(
        self,
        name: str,
        *operands: Register | None,
        integers: Iterable[int] = (),
        alpha: float = 0,
        beta: float = 0,
    ) -> Register:
        self.program.instructions.append(
            Instruction(name, list(operands), list(integers), alpha, beta)
        )
        return self.program.instructions[-1].results[0]

    def lower(self, node: ir.Node) -> None:
        """A node that cannot be compiled is a fault only once something asks for its results."""
        outputs = node.outputs
        results: Sequence[Register | Declined]
        try:
            if all(self.facts.source(value) is not value for value in outputs):
                results = [self[self.facts.source(value)] for value in outputs]
            elif op_of(node) not in self._lowerings:
                raise Declined(f"{describe(node)} is outside the set of ops that can be compiled")
            else:
                lowered = self._lowerings[op_of(node)](self, node)
                results = [lowered] if isinstance(lowered, Register) else lowered
                for value in outputs[: len(results)]:
                    self._check(value)
        except Declined as declined:
            results = [declined] * len(outputs)
        for index, value in enumerate(outputs):
            missing = Declined(f"output {index} of {describe(node)} cannot be compiled")
            self._registers.setdefault(value, results[index] if index < len(results) else missing)

    def finish(self, before: ir.Node, outputs: Sequence[Fact]) -> tuple[ir.Node, list[ir.Value]]:
        """Add the program's node, and return it with its results, in the types of ``outputs``."""
        self.program.drop_unused()
        _fuse(self.program)
        if len(self.program.instructions) > MAX_INSTRUCTIONS:
            raise Declined(f"it needs more than {MAX_INSTRUCTIONS} instructions")
        if any(fact.dtype not in (ir.DataType.FLOAT, ir.DataType.BOOL) for fact in outputs):
            raise Declined("it returns integers, and programs work in float32")
        node = add_program(self.editor, before, self.program, outputs)
        return node, [
            value
            if fact.dtype == ir.DataType.FLOAT
            else self.editor.add(before, "Cast", value, to=int(ir.DataType.BOOL))
            for value, fact in zip(node.outputs, outputs, strict=True)
        ]


def add_program(
    editor: Editor, before: ir.Node, program: Program, outputs: Sequence[Fact]
) -> ir.Node:
    inputs, attributes = program.encode()
    node = editor.add_node(
        before, "TensorIterator", inputs, attributes, outputs=len(outputs), domain=DOMAIN
    )
    for value, fact in zip(node.outputs, outputs, strict=True):
        editor.facts.set(value, Fact(ir.DataType.FLOAT, fact.shape))
        # The op has no shape function, so the model must say.
        value.type = ir.TensorType(ir.DataType.FLOAT)
        if fact.shape is not None:
            value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in fact.shape])
    return node


def reissue_program(editor: Editor, node: ir.Node, program: Program) -> ir.Node:
    """Replace a TensorIterator by ``program``, whose first outputs are the node's."""
    new = add_program(editor, node, program, [Fact()] * len(program.outputs))
    for old, value in zip(node.outputs, new.outputs, strict=False):
        value.shape = old.shape
        editor.facts.set(value, editor.facts(old))
        editor.replace(old, value)
    editor.succeed(new, node)
    return new


def _fuse(program: Program) -> None:
    """Make one instruction of a multiplication and the addition that alone reads it."""
    readers = Counter(program.reads())
    for instruction in program.instructions:
        for product, other in (
            (instruction.operands, instruction.operands[::-1]) if instruction.name == "Add" else ()
        ):
            made = product and product.instruction
            if (
                product
                and made
                and made.name == "Mul"
                and readers[product] == 1
                and product.stage == instruction.results[0].stage
            ):
                instruction.name, instruction.operands = "MulAdd", [*made.operands, other]
                break
    program.drop_unused()

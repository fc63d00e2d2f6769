"""A program as objects, and as the attributes and inputs of a TensorIterator node.

docs/program-format.md describes the attributes.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import onnx_ir as ir

from ort_recurrent.analysis.fact import Array
from ort_recurrent.base.signatures import DOMAIN, FORMAT_VERSION, INPUTS
from ort_recurrent.graph.nodes import operand


def is_program(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, "TensorIterator")


class Stage(IntEnum):
    """How often the executor computes a value."""

    ONCE = 0
    CHUNK = 1
    STEP = 2


@dataclass(eq=False)
class Register:
    stage: Stage = Stage.ONCE
    # For an input: what feeds it, worked out only if the program turns out to need it.
    source: Callable[[], ir.Value | Array] | None = None
    instruction: "Instruction | None" = None
    # For integers: that float32, in which every register is held, has them exactly.
    is_exact: bool = False

    @property
    def value(self) -> ir.Value:
        """What feeds an input of a program that was read from a node."""
        source = self.source and self.source()
        assert isinstance(source, ir.Value)
        return source

    @classmethod
    def of(cls, source: ir.Value | Array, stage: Stage = Stage.ONCE) -> "Register":
        return cls(stage, lambda: source)


@dataclass(eq=False)
class Instruction:
    name: str
    operands: list[Register | None]
    integers: Sequence[int] = ()
    alpha: float = 0.0
    beta: float = 0.0
    attributes: dict[str, Any] = field(default_factory=dict)  # of a sequence or cell op
    results: list[Register] = field(default_factory=list)

    def __post_init__(self) -> None:
        count = 1 + self.name.startswith("LSTM") + self.name.endswith("Sequence")
        stage = max(register.stage for register in self.operands if register is not None)
        self.results = [Register(stage, instruction=self) for _ in range(count)]


@dataclass
class Program:
    instructions: list[Instruction] = field(default_factory=list)
    # Each port is its registers, then the rest of its record.
    sliced: list[tuple[Register, tuple[int, ...]]] = field(default_factory=list)
    back_edges: list[tuple[Register, Register]] = field(default_factory=list)
    # ("concatenated", register, (axis, stride, adds axis)), ("last", register, ()) or
    # ("state", the merged input, ())
    outputs: list[tuple[str, Register, tuple[int, ...]]] = field(default_factory=list)
    max_steps: int | None = None

    def reads(self) -> Iterator[Register]:
        """Yield a register each time that anything reads it."""
        yield from (register for _, register, _ in self.outputs)
        yield from itertools.chain.from_iterable(self.back_edges)
        for instruction in self.instructions:
            yield from (register for register in instruction.operands if register is not None)

    def drop_unused(self) -> None:
        instructions, self.instructions = self.instructions, []
        live = set(self.reads())
        for instruction in reversed(instructions):
            if not live.isdisjoint(instruction.results):
                self.instructions.append(instruction)
                live.update(register for register in instruction.operands if register is not None)
        self.instructions.reverse()
        # One sliced input must stay, to give the number of steps.
        self.sliced = [port for port in self.sliced if port[0] in live] or self.sliced[:1]

    def encode(self) -> tuple[list[ir.Value | Array], dict[str, Any]]:
        """Return the node's inputs and attributes."""
        read = dict.fromkeys(
            itertools.chain((register for register, _ in self.sliced), self.reads())
        )
        inputs = [register for register in read if register.source is not None]
        results = [
            register for instruction in self.instructions for register in instruction.results
        ]
        number: dict[Register | None, int] = {r: i for i, r in enumerate(inputs + results)} | {
            None: -1
        }
        edges = {merged: i for i, (merged, _) in enumerate(self.back_edges)}
        attributes: dict[str, Any] = {
            "format_version": FORMAT_VERSION,
            "instructions": [i.name for i in self.instructions],
            "operands": [
                n
                for i in self.instructions
                for n in (len(i.operands), *map(number.get, i.operands))
            ],
            "integers": [int(n) for i in self.instructions for n in (len(i.integers), *i.integers)],
            "floats": [float(value) for i in self.instructions for value in (i.alpha, i.beta)],
            "sliced_inputs": [
                int(n) for register, rest in self.sliced for n in (number[register], *rest)
            ],
            "back_edges": [number[register] for edge in self.back_edges for register in edge],
        }
        if self.max_steps is not None:
            attributes["max_steps"] = self.max_steps
        for index, (kind, register, rest) in enumerate(self.outputs):
            source = edges[register] if kind == "state" else number[register]
            attributes.setdefault(f"{kind}_outputs", []).extend(map(int, (index, source, *rest)))
        for index, instruction in enumerate(self.instructions):
            attributes |= {
                f"i{index}_{name}": value for name, value in instruction.attributes.items()
            }
        return [register.source() for register in inputs if register.source], attributes

    @classmethod
    def decode(cls, node: ir.Node) -> "Program":
        given = {name: attribute.value for name, attribute in node.attributes.items()}

        def records(name: str, width: int) -> Iterator[tuple[Any, ...]]:
            return zip(*[iter(given.get(name, ()))] * width, strict=True)

        def counted(name: str) -> Iterator[list[int]]:
            values = iter(given.get(name, ()))
            return (list(itertools.islice(values, count)) for count in values)

        program = cls(max_steps=given.get("max_steps"))
        registers = [Register.of(operand(node, i)) for i in range(len(node.inputs))]
        columns = (
            given.get("instructions", ()),
            counted("operands"),
            counted("integers"),
            records("floats", 2),
        )
        for index, (name, operands, integers, floats) in enumerate(zip(*columns, strict=True)):
            prefix = f"i{index}_"
            own = {
                k.removeprefix(prefix): v
                for k, v in given.items()
                if name in INPUTS and k.startswith(prefix)
            }
            instruction = Instruction(
                name,
                [None if n < 0 else registers[n] for n in operands],
                integers,
                floats[0],
                floats[1],
                attributes=own,
            )
            program.instructions.append(instruction)
            registers += instruction.results
        program.sliced = [(registers[n], tuple(rest)) for n, *rest in records("sliced_inputs", 7)]
        program.back_edges = [(registers[a], registers[b]) for a, b in records("back_edges", 2)]
        outputs = {
            index: (
                kind,
                program.back_edges[n][0] if kind == "state" else registers[n],
                tuple(rest),
            )
            for kind, width in (("concatenated", 5), ("last", 2), ("state", 2))
            for index, n, *rest in records(f"{kind}_outputs", width)
        }
        program.outputs = [outputs[index] for index in range(len(node.outputs))]
        return program

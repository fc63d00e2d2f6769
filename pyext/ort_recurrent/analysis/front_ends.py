"""Which products belong to a model's front end: an STFT basis, a mel or a sinc filter bank.

A front end takes a quiet band out of a loud signal, so an error that is small beside the signal
can be all that the band holds. The rule goes by what surrounds a product. It is part of the front
end if no activation or recurrence comes before it, and if its result is measured, by a square, a
magnitude or a logarithm, before it meets one:

    audio -> Conv -> Pow -> Add -> MatMul -> Log -> MatMul -> Relu -> LSTM
             ^^^^                  ^^^^^^
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_recurrent.base.signatures import INPUTS
from ort_recurrent.graph.nodes import all_nodes, operands, subgraphs
from ort_recurrent.program.instructions import Instruction, Register
from ort_recurrent.program.ports import Program

_ACTIVATIONS = {
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Gelu", "Erf", "Mish", "Softplus"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Swish", "Tanh", "Softsign", *INPUTS),
}
_MEASURES = {"Abs", "Pow", "Sqrt", "Log", "Atan", "ReduceL1", "ReduceL2", "ReduceSumSquare"}

_Tensor = ir.Value | Register


class _Step(NamedTuple):
    """A node, an instruction, or the passing of a tensor into or out of a program or subgraph."""

    op: str
    operands: Sequence[_Tensor]
    results: Sequence[_Tensor]
    owner: ir.Node | Instruction | None = None

    @property
    def measures(self) -> bool:
        is_square = self.op in ("Mul", "MulAdd") and len(set(self.operands[:2])) == 1
        return is_square or self.op in _MEASURES


def _steps_of_program(node: ir.Node, program: Program) -> Iterator[_Step]:
    for register in program.inputs():
        if isinstance(register.source, ir.Value):
            yield _Step("Identity", [register.source], [register])
    for each in program.instructions:
        yield _Step(each.operation.name, each.reads, each.results, each)
    for edge in program.back_edges:
        yield _Step("Identity", [edge.next], [edge.state])
    for output, value in zip(program.outputs, node.outputs, strict=False):
        yield _Step("Identity", [output.register], [value])


def _steps(graph: ir.Graph, programs: Mapping[ir.Node, Program]) -> Iterator[_Step]:
    for node in all_nodes(graph):
        if node in programs:
            yield from _steps_of_program(node, programs[node])
        elif not subgraphs(node):
            yield _Step(node.op_type, operands(node), node.outputs, node)
        for inner in subgraphs(node):
            yield _Step("Identity", operands(node), inner.inputs)
            yield _Step("Identity", inner.outputs, node.outputs)


def _reachable(starts: Iterable[_Tensor], edges: Mapping[_Tensor, list[_Tensor]]) -> set[_Tensor]:
    found: set[_Tensor] = set()
    pending = list(starts)
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found.add(tensor)
            pending += edges.get(tensor, ())
    return found


def front_end(graph: ir.Graph, programs: Mapping[ir.Node, Program]) -> set[ir.Node | Instruction]:
    """Return the nodes, and the instructions of the nodes' ``programs``, that meet the rule."""
    steps = [step for step in _steps(graph, programs) if step.op not in ("Shape", "Size")]
    forwards: defaultdict[_Tensor, list[_Tensor]] = defaultdict(list)
    backwards: defaultdict[_Tensor, list[_Tensor]] = defaultdict(list)
    for step in steps:
        for operand in step.operands:
            forwards[operand] += step.results
        for result in step.results:
            backwards[result] += () if step.op in _ACTIVATIONS else step.operands
    learned = _reachable((r for s in steps if s.op in _ACTIVATIONS for r in s.results), forwards)
    measured = _reachable((s.operands[0] for s in steps if s.measures and s.operands), backwards)
    return {
        step.owner
        for step in steps
        if step.owner is not None
        and learned.isdisjoint(step.results)
        and not measured.isdisjoint(step.results)
    }

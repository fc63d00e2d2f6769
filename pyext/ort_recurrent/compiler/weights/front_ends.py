"""Which products belong to a model's front end: an STFT basis, a mel or a sinc filter bank.

A front end takes a quiet band out of a loud signal, so an error that is small beside the signal
can be all that the band holds. The rule goes by what surrounds a product. The front end starts at
one that has no activation or recurrence before it, and whose result is measured, by a square, a
magnitude or a logarithm, before it meets one. It goes on for as long as the values grow with the
signal: up to a logarithm, a normalisation, a bounded activation or a recurrence.

    audio -> Conv -> Pow -> Add -> MatMul -> Log -> MatMul -> Relu -> LSTM
             ^^^^                  ^^^^^^
    audio -> Conv -> Abs -> Conv -> Relu -> Conv -> Relu -> LSTM -> MatMul
             ^^^^           ^^^^            ^^^^
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_recurrent.base.signatures import INPUTS
from ort_recurrent.compiler.graph.nodes import all_nodes, operands, subgraphs
from ort_recurrent.compiler.ops.record import Trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS, ops_with
from ort_recurrent.compiler.program.ports import Program
from ort_recurrent.compiler.program.registers import Instruction, Register

# An instruction has the name of the op that it computes, but for the Linears and LayerNorm.
_PRODUCTS = FLOAT_LAYERS | ops_with(Trait.CONTRACTION | Trait.FOURIER) | {"Linear", "IntegerLinear"}
_BOUNDED = ops_with(Trait.BOUNDED).union(INPUTS)
_ACTIVATIONS = ops_with(Trait.ACTIVATION) | _BOUNDED
_NORMALIZATIONS = ops_with(Trait.NORMALIZES) | {"LayerNorm"}
_MEASURES = ops_with(Trait.MAGNITUDE)

_Tensor = ir.Value | Register
_Edges = tuple[Sequence[_Tensor], Sequence[_Tensor]]  # from each of the first to all the second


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

    @property
    def evens_out_loudness(self) -> bool:
        if self.op == "Div":
            divisor = self.operands[-1]
            constant = divisor.constant if isinstance(divisor, Register) else divisor.const_value
            return constant is None
        return self.op == "Log" or self.op in _BOUNDED or self.op in _NORMALIZATIONS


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


def _reachable(starts: Iterable[_Tensor], edges: Iterable[_Edges]) -> set[_Tensor]:
    following: defaultdict[_Tensor, list[_Tensor]] = defaultdict(list)
    for sources, targets in edges:
        for source in sources:
            following[source].extend(targets)
    found: set[_Tensor] = set()
    pending = list(starts)
    while pending:
        tensor = pending.pop()
        if tensor not in found:
            found.add(tensor)
            pending += following[tensor]
    return found


def front_end(graph: ir.Graph, programs: Mapping[ir.Node, Program]) -> set[ir.Node | Instruction]:
    """Return the nodes, and the instructions of the nodes' ``programs``, that meet the rule."""
    steps = [step for step in _steps(graph, programs) if step.op not in ("Shape", "Size")]
    after_activation = _reachable(
        (result for step in steps if step.op in _ACTIVATIONS for result in step.results),
        ((step.operands, step.results) for step in steps),
    )
    measured = _reachable(
        (operand for step in steps if step.measures for operand in step.operands[:1]),
        ((step.results, step.operands) for step in steps if step.op not in _ACTIVATIONS),
    )
    products = {result for step in steps if step.op in _PRODUCTS for result in step.results}
    as_loud_as_the_signal = _reachable(
        (products & measured) - after_activation,
        ((step.operands, step.results) for step in steps if not step.evens_out_loudness),
    )
    return {
        step.owner
        for step in steps
        if step.owner is not None and not as_loud_as_the_signal.isdisjoint(step.results)
    }

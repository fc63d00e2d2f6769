"""Find the products in a model's front end: an STFT basis, a mel or a sinc filter bank.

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
_LINEARS = {"Linear", "IntegerLinear", "QuantizedLinear"}
_PRODUCTS = FLOAT_LAYERS | ops_with(Trait.CONTRACTION | Trait.FOURIER) | _LINEARS
_BOUNDED = ops_with(Trait.BOUNDED).union(INPUTS)
_ACTIVATIONS = ops_with(Trait.ACTIVATION) | _BOUNDED | {"LogAddExp", "Silu"}
_NORMALIZATIONS = ops_with(Trait.NORMALIZES) | {"LayerNorm"}
_MAGNITUDES = ops_with(Trait.MAGNITUDE)

_Tensor = ir.Value | Register
_Link = tuple[Sequence[_Tensor], Sequence[_Tensor]]  # from each of the first to all the second


class _Edge(NamedTuple):
    """A node, an instruction, or the passing of a tensor into or out of a program or subgraph."""

    op: str
    operands: Sequence[_Tensor]
    results: Sequence[_Tensor]
    owner: ir.Node | Instruction | None = None

    @property
    def takes_magnitude(self) -> bool:
        is_square = self.op in ("Mul", "MulAdd") and len(set(self.operands[:2])) == 1
        return is_square or self.op in _MAGNITUDES

    @property
    def evens_out_loudness(self) -> bool:
        if self.op == "Div":
            divisor = self.operands[-1]
            constant = divisor.constant if isinstance(divisor, Register) else divisor.const_value
            return constant is None
        return self.op == "Log" or self.op in _BOUNDED or self.op in _NORMALIZATIONS


def _edges_of_program(node: ir.Node, program: Program) -> Iterator[_Edge]:
    for register in program.inputs():
        if isinstance(register.source, ir.Value):
            yield _Edge("Identity", [register.source], [register])
    for each in program.instructions:
        yield _Edge(each.operation.name, each.reads, each.results, each)
    for edge in program.back_edges:
        yield _Edge("Identity", [edge.next], [edge.state])
    for output, value in zip(program.outputs, node.outputs, strict=False):
        yield _Edge("Identity", [output.register], [value])


def _edges(graph: ir.Graph, programs: Mapping[ir.Node, Program]) -> Iterator[_Edge]:
    for node in all_nodes(graph):
        if node in programs:
            yield from _edges_of_program(node, programs[node])
        elif not subgraphs(node):
            yield _Edge(node.op_type, operands(node), node.outputs, node)
        for inner in subgraphs(node):
            yield _Edge("Identity", operands(node), inner.inputs)
            yield _Edge("Identity", inner.outputs, node.outputs)


def _reachable(starts: Iterable[_Tensor], links: Iterable[_Link]) -> set[_Tensor]:
    following: defaultdict[_Tensor, list[_Tensor]] = defaultdict(list)
    for sources, targets in links:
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
    edges = [edge for edge in _edges(graph, programs) if edge.op not in ("Shape", "Size")]
    after_activation = _reachable(
        (result for edge in edges if edge.op in _ACTIVATIONS for result in edge.results),
        ((edge.operands, edge.results) for edge in edges),
    )
    measured = _reachable(
        (operand for edge in edges if edge.takes_magnitude for operand in edge.operands[:1]),
        ((edge.results, edge.operands) for edge in edges if edge.op not in _ACTIVATIONS),
    )
    products = {result for edge in edges if edge.op in _PRODUCTS for result in edge.results}
    as_loud_as_the_signal = _reachable(
        (products & measured) - after_activation,
        ((edge.operands, edge.results) for edge in edges if not edge.evens_out_loudness),
    )
    return {
        edge.owner
        for edge in edges
        if edge.owner is not None and not as_loud_as_the_signal.isdisjoint(edge.results)
    }

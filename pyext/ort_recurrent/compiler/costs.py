"""The cost model: the time that nodes are expected to take in ORT, and in a program.

A time is a sum of counts of `Work`, each at its price. `benchmarks/fit_costs.py` fits the prices.
They are plain numbers, so that a stored model does not depend on the machine that wrote it.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler import policy
from ort_recurrent.compiler.graph.fact import FactSource
from ort_recurrent.compiler.graph.nodes import attribute, op_of, operand, operands, reads, subgraphs
from ort_recurrent.compiler.graph.symbols import value_at
from ort_recurrent.compiler.ops.record import Trait
from ort_recurrent.compiler.ops.table import FLOAT_LAYERS, MOVES, RESHAPES, ops_with

TYPICAL_SIZE = 32  # what a free size counts as
LANES = 8  # the floats in a vector

_CONVOLUTIONS = ops_with(Trait.CONVOLUTION) & FLOAT_LAYERS | {"ConvTranspose"}
_FUNCTIONS = ops_with(Trait.BOUNDED | Trait.NORMALIZES | Trait.MAGNITUDE)


class Work(NamedTuple):
    """Counts of what takes time, or the nanoseconds that one of each takes."""

    regions: float = 0
    edges: float = 0  # elements that enter or leave a region
    nodes: float = 0
    moved: float = 0  # elements
    computed: float = 0  # elements, by arithmetic
    functions: float = 0  # elements, by a function such as Tanh or Softmax
    sums: float = 0  # elements that products write
    products: float = 0  # multiply-adds
    idle_lanes: float = 0  # multiply-adds that would fill the vectors of a product's columns
    depthwise: float = 0  # multiply-adds
    windows: float = 0  # elements of a convolution's windows, which ORT lays side by side
    picture_windows: float = 0  # the same in two dimensions, where it mostly need not
    weights: float = 0  # elements


IN_ORT = Work(
    nodes=448,
    moved=0.0999,
    computed=0.122,
    functions=0.231,
    sums=0.0462,
    products=0.0111,
    idle_lanes=0.0109,
    windows=0.184,
    picture_windows=0.0109,
    weights=0.0269,
)
IN_A_PROGRAM = Work(
    regions=1110,
    edges=0.0259,
    nodes=92,
    moved=0.0338,
    computed=0.0258,
    functions=0.0678,
    sums=0.0624,
    products=0.00842,
    idle_lanes=0.00213,
    windows=0.0189,
    picture_windows=0.0199,
    weights=0.0176,
)
# Nine in ten predicted speed-ups are within this factor of the measured ones.
ERROR = 1.38


class Estimate(NamedTuple):
    """The nanoseconds that some work takes in each place."""

    in_ort: float
    in_a_program: float

    @classmethod
    def of(cls, work: Work) -> "Estimate":
        def time(prices: Work) -> float:
            return sum(count * price for count, price in zip(work, prices, strict=True))

        return cls(time(IN_ORT), time(IN_A_PROGRAM))

    @property
    def gain(self) -> float:
        return self.in_ort - self.in_a_program

    def __str__(self) -> str:
        return f"about {self.in_a_program / 1e3:,.1f} us, against {self.in_ort / 1e3:,.1f} in ORT"


def work_of_region(
    facts: FactSource, nodes: Sequence[ir.Node], results: Iterable[ir.Value]
) -> Work:
    """Return the work of nodes that would be one program, with these results."""
    inside = set(nodes)
    inputs = {value for node in nodes for value in reads(node) if value.producer() not in inside}
    parts = [work_at_edges(facts, [*inputs, *results]), *(work_of(facts, node) for node in nodes)]
    return Work(*map(sum, zip(*parts, strict=True)))


def work_at_edges(facts: FactSource, values: Iterable[ir.Value]) -> Work:
    """Return what one more region costs, which these values enter or leave."""
    return Work(regions=1, edges=sum(_elements(facts, v) for v in values if not facts(v).load))


def work_of(facts: FactSource, node: ir.Node) -> Work:
    """Return a node's work. Of a node that holds graphs or a recurrence, that is only its call."""
    op, written = op_of(node), sum(_elements(facts, value) for value in node.outputs)
    if op in ("Constant", "Identity"):
        return Work()  # ORT removes them too
    if op in RESHAPES or node.domain == DOMAIN or subgraphs(node):
        return Work(nodes=1)
    if op in MOVES:
        return Work(nodes=1, moved=written)
    if weights_or_factor(node) and (product := _work_of_product(facts, node, written)):
        return product
    read = (_elements(facts, value) for value in operands(node) if not facts(value).load)
    elements = max([written, *read])
    if op in _FUNCTIONS:
        return Work(nodes=1, functions=elements)
    return Work(nodes=1, computed=elements)


def weights_or_factor(node: ir.Node) -> ir.Value | None:
    """Return the second operand of a product of floats, which a program packs if it is constant."""
    return operand(node, 1) if op_of(node) in FLOAT_LAYERS | _CONVOLUTIONS else None


def _work_of_product(facts: FactSource, node: ir.Node, sums: int) -> Work | None:
    op, shape = op_of(node), _typical_shape(facts, operand(node, 1))
    if len(shape) < (3 if op in _CONVOLUTIONS else 2):
        return None
    work = Work(nodes=1, sums=sums, weights=math.prod(shape))
    groups, taps = max(attribute(node, "group", 1), 1), math.prod(shape[2:])
    if op == "ConvTranspose":
        columns, strides = shape[1], attribute(node, "strides", ())
        products = _elements(facts, operand(node)) * columns * taps
        work = work._replace(windows=products * groups // shape[0])
        if groups == 1 and policy.gains_by_joining_phases(columns, strides):
            steps = [max(stride, 1) for stride in strides]
            columns *= math.prod(
                n % step or step for n, step in zip(shape[2:], steps, strict=False)
            )
    elif op in _CONVOLUTIONS:
        columns, products = max(shape[0] // groups, 1), sums * shape[1] * taps
        windows = products // columns if taps > 1 else 0
        if len(shape) > 3:
            work = work._replace(picture_windows=windows)
        else:
            work = work._replace(windows=windows)
        if groups > 1 and shape[1] == 1:
            return work._replace(depthwise=products)
    else:
        terms, columns = shape[-2:]
        if attribute(node, "transB", 0):
            terms, columns = columns, terms
        products = sums * terms
    return work._replace(products=products, idle_lanes=products * (-columns % LANES) // columns)


def _typical_shape(facts: FactSource, value: ir.Value) -> list[int]:
    return [min(max(value_at(size, TYPICAL_SIZE), 1), 1 << 31) for size in facts(value).shape or ()]


def _elements(facts: FactSource, value: ir.Value) -> int:
    return min(math.prod(_typical_shape(facts, value)), 1 << 62)

"""Find the sizes that a graph forces on the free axes of its state.

    scores = Where(mask[20], -inf, q @ Concat(cache[n], new[4]))

needs n + 4 = 20. These are only proposals, which a trial run must bear out.
"""

from collections.abc import Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.facts.finder import Facts
from ort_recurrent.compiler.graph.fact import Fact
from ort_recurrent.compiler.graph.nodes import attribute, op_of, operands
from ort_recurrent.compiler.graph.symbols import Expr, Int, as_linear, new_size
from ort_recurrent.compiler.ops.elementwise import Elementwise
from ort_recurrent.compiler.ops.table import ops_of_kind

# Each axis stands as this plus a symbol, so that no window or slice seems to reach past its end.
_LARGE = 1 << 20
# One size may show only once another is known, as a batch must be for a Reshape to [batch, -1].
_MOST_ROUNDS = 3
_BROADCASTING = ops_of_kind(Elementwise)

Place = tuple[str, int]  # an input, and one of its axes


def forced_sizes(
    proto: onnx.ModelProto, shapes: Mapping[str, Sequence[int | None]]
) -> dict[Place, int]:
    """Return sizes for some of the axes that are None in the inputs' ``shapes``."""
    model = normalize(proto)
    facts, found = Facts(model), dict[Place, int]()
    for _ in range(_MOST_ROUNDS):
        symbols: dict[Place, Expr] = {}
        inputs = []
        for value in model.graph.inputs:
            name, sizes = value.name or "", list[Int]()
            for axis, given in enumerate(shapes.get(name, ())):
                size = found.get((name, axis), given)
                if size is None:
                    symbols[name, axis] = new_size()
                sizes.append(_LARGE + symbols[name, axis] if size is None else size)
            inputs.append(Fact(value.dtype, tuple(sizes)) if name in shapes else facts(value))
        facts.add_graph(model.graph, inputs)
        count = len(found)
        for node in model.graph:
            for first, second in _sizes_that_must_agree(facts, node):
                found = _solved(first - second, symbols) | found
        if len(found) in (count, count + len(symbols)):
            break
    return found


def _sizes_that_must_agree(facts: Facts, node: ir.Node) -> Iterator[tuple[Int, Int]]:
    shapes = [shape for value in operands(node) if (shape := facts(value).shape)]
    for other in shapes[1:]:
        if op_of(node) in _BROADCASTING:
            for shape in shapes[: shapes.index(other)]:
                pairs = zip(shape[::-1], other[::-1], strict=False)
                yield from (pair for pair in pairs if 1 not in pair)
        elif op_of(node) == "Concat" and len(other) == len(shapes[0]):
            joined = attribute(node, "axis") % len(other)
            pairs = zip(shapes[0], other, strict=True)
            yield from (pair for axis, pair in enumerate(pairs) if axis != joined)
        elif op_of(node) == "MatMul":
            yield shapes[0][-1], other[-2:][0]


def _solved(zero: Int, symbols: Mapping[Place, Expr]) -> dict[Place, int]:
    """Return the size at which ``zero`` is 0, if it depends on just one of the axes."""
    for place, symbol in symbols.items() if isinstance(zero, Expr) else ():
        slope, rest = as_linear(zero, symbol) or (0, 0)
        if slope and isinstance(rest, int) and rest % slope == 0 and 0 < rest // slope < _LARGE:
            return {place: _LARGE - rest // slope}
    return {}

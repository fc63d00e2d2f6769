"""Spell out the ops that ORT fused before it saved the model, so that the other passes know them.

Those that no program takes are put back at the end: a saved model is often run without ORT's
optimiser, which would otherwise fuse them again.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.editing.editor import Editor, Operand
from ort_recurrent.compiler.graph.nodes import (
    Declined,
    all_nodes,
    attributes_of,
    is_used,
    operand,
    optional_input,
    subgraphs,
)
from ort_recurrent.compiler.ops import arguments as args
from ort_recurrent.compiler.ops.activations import PARAMETERS

_DOMAIN = "com.microsoft"
_SPELLED_OUT = "spelled_out"  # in the metadata of a fused op's last part
_FLOAT = ir.DataType.FLOAT
_CONV_LISTS = ("dilations", "kernel_shape", "pads", "strides")


def unfuse(editor: Editor) -> None:
    # Some need ranks, which in a loop are known only once the others are spelled out.
    graph = editor.model.graph
    if _unfuse_once(editor) and any(node.domain == _DOMAIN for node in all_nodes(graph)):
        editor.tidy()
        editor.facts.refresh()
        _unfuse_once(editor)


def _unfuse_once(editor: Editor) -> bool:
    changed = False
    can_quantize = args.opset_has(editor.facts.opset, "DynamicQuantizeLinear")
    rules = _RULES | _QUANTIZED_RULES if can_quantize else _RULES
    for node in all_nodes(editor.model.graph):
        if changed and not subgraphs(node):
            editor.facts.add_node(node)
        if node.domain == _DOMAIN and node.op_type in rules and node.outputs:
            with contextlib.suppress(Declined):
                _Fused(editor, node).replace(rules[node.op_type])
                changed = True
    return changed


def fuse_again(editor: Editor) -> None:
    for node in list(all_nodes(editor.model.graph)):
        if fused := node.meta.get(_SPELLED_OUT):
            fused.restore()


class _Fused:
    """A fused node and its parts. No schema has checked it, so a rule must read all that it has."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self.editor, self.node = editor, node
        self.unread_attributes = attributes_of(node)
        self.unread_inputs = {i for i, value in enumerate(node.inputs) if value is not None}
        self.results: dict[int, ir.Value] = {}  # other than the first, which a rule returns
        self.parts: list[ir.Node] = []
        self.places: list[tuple[ir.Node, int] | None] = []  # where the parts read each input
        self.wiring: list[object] = []  # of the parts, as the rule made them

    def replace(self, rule: Callable[["_Fused"], ir.Value]) -> None:
        self.results[0] = rule(self)
        wanted = {i: value for i, value in enumerate(self.node.outputs) if is_used(value)}
        if self.unread_attributes or self.unread_inputs or wanted.keys() - self.results.keys():
            raise Declined("it has a part that the rule does not know")
        uses = {v: (part, i) for part in self.parts for i, v in enumerate(part.inputs) if v}
        self.places = [uses[value] if value else None for value in self.node.inputs]
        self.wiring = self._current_wiring()
        self.parts[-1].meta[_SPELLED_OUT] = self
        for index, value in wanted.items():
            self.editor.replace(value, self.results[index])

    def restore(self) -> None:
        """Put the fused op back, if its parts are all still there and still do what it does.

        Streaming, for one, takes the padding out of a Conv, and may delay what an Add reads.
        """
        last, node = self.parts[-1], self.node
        if any(part.graph is not last.graph for part in self.parts):
            return
        if self._current_wiring() != self.wiring:
            return
        inputs = [place and place[0].inputs[place[1]] for place in self.places]
        wanted = {i: value for i, value in self.results.items() if self._is_read_outside(value)}
        count = max(wanted, default=0) + 1
        new = self.editor.add_node(
            last, node.op_type, inputs, node.attributes, outputs=count, domain=_DOMAIN
        )
        new.name = node.name or new.name
        for index, value in enumerate(new.outputs):
            if index in wanted:
                self.editor.replace(wanted[index], value)
            elif index:
                value.name = ""

    def _current_wiring(self) -> list[object]:
        """Return each part's attributes and inputs, with the fused node's inputs as positions."""
        inputs = [place and optional_input(*place) for place in self.places]
        return [
            (attributes_of(part), [inputs.index(v) if v in inputs else v for v in part.inputs])
            for part in self.parts
        ]

    def _is_read_outside(self, value: ir.Value) -> bool:
        return value.is_graph_output() or any(n not in self.parts for n in value.consumers())

    def input(self, index: int) -> ir.Value:
        self.unread_inputs.discard(index)
        return operand(self.node, index)

    def optional(self, index: int) -> ir.Value | None:
        self.unread_inputs.discard(index)
        return optional_input(self.node, index)

    def attribute(self, name: str, default: Any) -> Any:
        value = self.unread_attributes.pop(name, default)
        if type(value) is not type(default):
            raise Declined(f"its attribute {name!r} has the wrong type")
        return value

    def attributes(self, **defaults: Any) -> dict[str, Any]:
        return {name: self.attribute(name, default) for name, default in defaults.items()}

    def numbers(self, name: str, kind: type) -> list[Any]:
        values: list[Any] = self.attribute(name, [])
        if not all(isinstance(value, kind) for value in values):
            raise Declined(f"its attribute {name!r} has the wrong type")
        return values

    def add(self, op: str, *inputs: Operand | float, **attributes: Any) -> ir.Value:
        """Add a part. A number becomes a constant of the type of the fused node's first input."""
        given = [self._constant(v) if isinstance(v, float) else v for v in inputs]
        while given[-1] is None:
            given.pop()
        return self.add_node(op, given, attributes).outputs[0]

    def add_node(
        self, op: str, inputs: Sequence[Operand], attributes: dict[str, Any], outputs: int = 1
    ) -> ir.Node:
        if not args.opset_has(self.editor.facts.opset, op):
            raise Declined(f"its opset has no {op}")
        self.parts.append(self.editor.add_node(self.node, op, inputs, attributes, outputs=outputs))
        return self.parts[-1]

    def _constant(self, number: float) -> Operand:
        dtype = self.editor.facts(operand(self.node)).dtype
        if dtype is None:
            raise Declined("its type is not known")
        return np.array(number, dtype.numpy())

    def plus_input(self, x: ir.Value, index: int) -> ir.Value:
        addend = self.optional(index)
        return x if addend is None else self.add("Add", x, addend)

    def times(self, x: ir.Value, factor: float) -> ir.Value:
        return x if factor == 1 else self.add("Mul", x, factor)

    def activation(self) -> tuple[str, tuple[str, ...]]:
        name = self.attribute("activation", "")
        if name not in PARAMETERS:
            raise Declined("its activation is not known")
        return name, tuple(PARAMETERS[name])


def _gemm(f: _Fused) -> ir.Value:
    attributes = f.attributes(alpha=1.0, beta=1.0, transA=0, transB=0)
    product = f.add("Gemm", f.input(0), f.input(1), f.optional(2), **attributes)
    name, parameters = f.activation()
    given = [each for each in parameters if f"activation_{each}" in f.unread_attributes]
    return f.add(name, product, **{each: f.attribute(f"activation_{each}", 0.0) for each in given})


def _matmul(f: _Fused) -> ir.Value:
    factors = []
    for index, letter in enumerate("AB"):
        x = f.input(index)
        swaps, moves = f.attribute(f"trans{letter}", 0), f.attribute(f"transBatch{letter}", 0)
        order = list(range(len(args.shape_of(f.editor.facts, x)))) if swaps or moves else []
        if moves and len(order) < 3:
            raise Declined("it is not valid")
        if moves:
            order = [*order[1:-1], 0, order[-1]]
        if swaps:
            order[-2:] = order[-2:][::-1]
        factors.append(x if order == sorted(order) else f.add("Transpose", x, perm=order))
    return f.times(f.add("MatMul", *factors), f.attribute("alpha", 1.0))


def _conv(f: _Fused) -> ir.Value:
    attributes = f.attributes(auto_pad="NOTSET", group=1)
    attributes |= {name: f.numbers(name, int) for name in _CONV_LISTS}
    total = f.plus_input(f.add("Conv", f.input(0), f.input(1), f.optional(2), **attributes), 3)
    values = f.numbers("activation_params", float)
    if "activation" not in f.unread_attributes:
        return total
    if f.unread_attributes["activation"] == "Clip" and len(values) == 2:
        name = f.attribute("activation", "")
        if args.input_for(name, "min", f.editor.facts.opset) is None:
            return f.add(name, total, min=values[0], max=values[1])
        return f.add(name, total, *values)
    name, parameters = f.activation()
    if len(values) != len(parameters):
        raise Declined("it is not valid")
    return f.add(name, total, **dict(zip(parameters, values, strict=True)))


def _quick_gelu(f: _Fused) -> ir.Value:
    x = f.input(0)
    return f.add("Mul", x, f.add("Sigmoid", f.times(x, f.attribute("alpha", 1.702))))


def _gelu(f: _Fused) -> ir.Value:
    x = f.plus_input(f.input(0), 1)
    twice_the_gate = f.add("Add", f.add("Erf", f.add("Div", x, math.sqrt(2))), 1.0)
    return f.add("Mul", f.add("Mul", x, twice_the_gate), 0.5)


def _fast_gelu(f: _Fused) -> ir.Value:
    x = f.plus_input(f.input(0), 1)
    cubic = f.add("Add", x, f.add("Mul", f.add("Pow", x, 3.0), 0.044715))
    twice_the_gate = f.add("Add", f.add("Tanh", f.add("Mul", cubic, math.sqrt(2 / math.pi))), 1.0)
    return f.add("Mul", f.add("Mul", x, 0.5), twice_the_gate)


def _skip_normalization(f: _Fused) -> ir.Value:
    op = f.node.op_type.removeprefix("Skip")
    parameters = [f.input(2)] if op.startswith("Simplified") else [f.input(2), f.optional(3)]
    total = f.plus_input(f.add("Add", f.input(0), f.input(1)), 2 + len(parameters))
    f.results[3] = total
    return f.add(op, total, *parameters, axis=-1, epsilon=f.attribute("epsilon", 1e-12))


def _scaled_product(
    f: _Fused, inputs: list[ir.Value | None], scales: tuple[ir.Value, ir.Value]
) -> ir.Value:
    sums = f.add("Cast", f.add("MatMulInteger", *inputs), to=int(_FLOAT))
    if any(f.editor.facts(scale).dtype not in (_FLOAT, None) for scale in scales):
        raise Declined("its scales are not float32")
    return f.add("Mul", sums, f.add("Mul", *scales))


def _dynamic_product(f: _Fused) -> ir.Value:
    quantize = f.add_node("DynamicQuantizeLinear", [f.input(0)], {}, outputs=3)
    quantized, scale, zero = quantize.outputs
    product = _scaled_product(f, [quantized, f.input(1), zero, f.optional(3)], (scale, f.input(2)))
    return f.plus_input(product, 4)


def _integer_product(f: _Fused) -> ir.Value:
    if f.optional(4) is not None and f.editor.facts(f.input(4)).size not in (None, 1):
        raise Declined("it has a zero point for each row, which ORT's MatMulInteger refuses")
    inputs = [f.input(0), f.input(1), f.optional(4), f.optional(5)]
    return f.plus_input(_scaled_product(f, inputs, (f.input(2), f.input(3))), 6)


def _quantized_gemm(f: _Fused) -> ir.Value:
    a, b = (
        f.add("Transpose", f.input(index), perm=[1, 0]) if f.attribute(name, 0) else f.input(index)
        for index, name in ((0, "transA"), (3, "transB"))
    )
    sums = f.plus_input(f.add("MatMulInteger", a, b, f.input(2), f.input(5)), 6)
    scale = f.add("Mul", f.input(1), np.array(f.attribute("alpha", 1.0), np.float32))
    scale = f.add("Mul", scale, f.input(4))
    sums = f.add("Cast", sums, to=int(_FLOAT))
    if f.optional(7) is None:
        return f.add("Mul", sums, scale)
    steps = f.add("Mul", sums, f.add("Div", scale, f.input(7)))
    return f.add("QuantizeLinear", steps, np.array(1, np.float32), f.input(8))


def _qlinear(f: _Fused) -> ir.Value:
    """Spell out a QLinear op: dequantise its operands, compute, and quantise the result."""
    op = f.node.op_type.removeprefix("QLinear")
    end = 6 if op in ("Add", "Mul") else 3
    values = [
        f.add("DequantizeLinear", f.input(i), f.input(i + 1), f.optional(i + 2))
        for i in range(0, end, 3)
    ]
    result = f.add(op, *values, **(f.attributes(alpha=0.01) if op == "LeakyRelu" else {}))
    # The zero point gives QuantizeLinear its type, so it cannot be left out.
    return f.add("QuantizeLinear", result, f.input(end), f.input(end + 1))


_RULES = {
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "TransposeMatMul": _matmul,
    "FusedConv": _conv,
    "QuickGelu": _quick_gelu,
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _fast_gelu,
    "SkipLayerNormalization": _skip_normalization,
    "SkipSimplifiedLayerNormalization": _skip_normalization,
}
_QUANTIZED_RULES = {
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": _integer_product,
    "QGemm": _quantized_gemm,
    **{f"QLinear{op}": _qlinear for op in ("Add", "Mul", "Sigmoid", "LeakyRelu")},
}

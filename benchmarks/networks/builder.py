"""Writes the graph of a random network, and keeps count of its work."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from from_tests import Dice
from networks.network import Axes, FreeSize, Input

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
WORK_OF_AN_ELEMENT = 6  # a pass over an element takes about as long as this many multiply-adds
Declared = tuple[int, Axes | None]  # a type and a shape


class Value(str):
    """A tensor's name, with its channels, and its positions when each free size is 1."""

    width: int
    positions: float

    def __new__(cls, name: str, width: int = 0, positions: float = 0) -> Self:
        value = super().__new__(cls, name)
        value.width, value.positions = width, positions
        return value

    def sized(self, width: int | None = None, positions: float | None = None) -> "Value":
        return Value(self, width or self.width, positions or self.positions)


class Builder(Dice):
    """One network as it is written, with the dice that decide it.

    `g.Add(x, 1.0)` adds a node, and returns an output that is sized as its first input. Anything
    but a name becomes a constant: Python's floats are float32, and its integers int64.
    """

    def __init__(self, seed: int | Sequence[int]) -> None:
        super().__init__(seed)
        self.opset = self.number(13, 20)
        # An exporter has the same habits throughout a model.
        self.folds_batch_norm = self.chance(0.7)
        self.spells_out = self.chance(0.3)  # even what the opset has an op for
        self.has_odd_widths = self.chance(0.3)
        self.inputs: list[Input] = []
        self.free_sizes: dict[str, FreeSize] = {}
        self.work = 0.0  # in multiply-adds, when each free size is 1
        self._nodes: list[onnx.NodeProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._serials = itertools.count()

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if not op[0].isupper():
            raise AttributeError(op)

        def add(*inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
            like = next((each for each in inputs if isinstance(each, Value)), Value(""))
            name = self._new_name(op)
            names = [f"{name}_output_{index}" for index in range(outputs or 1)]
            sources = [each if isinstance(each, str) else self.constant(each) for each in inputs]
            self._nodes.append(helper.make_node(op, sources, names, name, **attributes))
            self.work += WORK_OF_AN_ELEMENT * like.width * like.positions
            values = [Value(each, like.width, like.positions) for each in names]
            return values if outputs else values[0]

        return add

    def _new_name(self, kind: str) -> str:
        return f"{kind}_{next(self._serials)}"

    def has_op_of(self, opset: int) -> bool:
        """Return whether the exporter uses an op that came with this opset."""
        return self.opset >= opset and not self.spells_out

    def width(self, least: float, most: float) -> int:
        """Return a number of channels. Each doubling is as likely as the next."""
        width = math.exp(self.rng.uniform(math.log(least), math.log(most)))
        step = 1 if self.has_odd_widths else 8 if width < 64 else 16 if width < 128 else 32
        return max(step, round(width / step) * step)

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        name = self._new_name("constant")
        self._constants[name] = array.astype(np.float32) if array.dtype.kind == "f" else array
        return name

    def weights(self, *shape: int, terms: float = 1, gain: float = 1.0) -> str:
        """Return weights for which a sum of ``terms`` products is ``gain`` times an input."""
        # Uniform numbers are several times quicker to draw than normal ones.
        centred = self.rng.random(shape, np.float32) - np.float32(0.5)
        return self.constant(centred * np.float32(gain * math.sqrt(12 / terms)))

    def bias(self, *shape: int) -> str:
        return self.weights(*shape, gain=0.1)

    def scales(self, *shape: int) -> str:
        return self.constant(self.rng.uniform(0.8, 1.2, shape))

    def free(self, name: str, least: int, most: int, **traits: Any) -> str:
        """Add a free size, and return its name. The traits are those of `FreeSize`."""
        self.free_sizes[name] = FreeSize(least, most, **traits)
        return name

    def batch(self, most: int = 8) -> int | str:
        """Return the batch axis, which some exports fix at 1."""
        return 1 if self.chance(0.3) else self.free("batch", 1, most, is_mostly_least=True)

    def input(
        self, name: str, axes: Axes, width: int = 0, positions: float = 1, **content: Any
    ) -> Value:
        """Add an input. ``content`` is as for `Input`."""
        self.inputs.append(Input(name, axes, **content))
        return Value(name, width, positions)

    def output(self, name: str, value: Value, axes: Axes) -> Value:
        """Make a value an output, and return it under its new name."""
        for node in self._nodes:
            for names in (node.input, node.output):
                if value in names:
                    names[:] = [name if each == value else each for each in names]
        self._outputs.append(helper.make_tensor_value_info(name, FLOAT, axes))
        return Value(name, value.width, value.positions)

    def body(
        self,
        step: Callable[..., Sequence[Value]],
        inputs: Sequence[tuple[Value, Declared]],
        outputs: Sequence[Declared],
    ) -> onnx.GraphProto:
        """Return a loop's body. ``step`` is given a parameter sized as each of ``inputs``."""
        outer, self._nodes = self._nodes, []
        parameters = [Value(self._new_name("in"), like.width, like.positions) for like, _ in inputs]
        results = [self.Identity(each) for each in step(*parameters)]
        nodes, self._nodes = self._nodes, outer

        def declare(names: Sequence[str], types: Sequence[Declared]) -> list[onnx.ValueInfoProto]:
            pairs = zip(names, types, strict=True)
            return [helper.make_tensor_value_info(name, *each) for name, each in pairs]

        declared = declare(parameters, [each for _, each in inputs]), declare(results, outputs)
        return helper.make_graph(nodes, self._new_name("body"), *declared)

    def model(self) -> onnx.ModelProto:
        inputs = [
            helper.make_tensor_value_info(each.name, INT64 if each.is_integer else FLOAT, each.axes)
            for each in self.inputs
        ]
        constants = [numpy_helper.from_array(v, name) for name, v in self._constants.items()]
        graph = helper.make_graph(self._nodes, "generated", inputs, self._outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

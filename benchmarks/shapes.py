"""A benchmark shape, and the one-node model that has it."""

import csv
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


@dataclass(frozen=True)
class Shape:
    op: str
    steps: int
    batch: int
    inputs: int
    hidden: int
    directions: int = 1

    def __str__(self) -> str:
        kind = "bi" * (self.directions - 1) + self.op
        return f"{kind} T={self.steps} N={self.batch} I={self.inputs} H={self.hidden}"

    @property
    def attributes(self) -> dict[str, int | str]:
        direction = "bidirectional" if self.directions == 2 else "forward"
        reset = {"linear_before_reset": 1} if self.op == "GRU" else {}
        return {"hidden_size": self.hidden, "direction": direction, **reset}

    @cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """Drawn as PyTorch initialises them."""
        rng, bound = np.random.default_rng(0), self.hidden**-0.5
        width = GATES[self.op] * self.hidden
        sizes = {"W": (width, self.inputs), "R": (width, self.hidden), "B": (2 * width,)}
        return {
            name: rng.uniform(-bound, bound, (self.directions, *size)).astype(np.float32)
            for name, size in sizes.items()
        }

    @cached_property
    def feeds(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(1)
        feeds = {"X": rng.normal(size=(self.steps, self.batch, self.inputs))}
        for name in ["initial_h", "initial_c"][: 1 + (self.op == "LSTM")]:
            feeds[name] = rng.uniform(-0.5, 0.5, (self.directions, self.batch, self.hidden))
        return {name: value.astype(np.float32) for name, value in feeds.items()}

    def model(self, constant_weights: bool = True, lengths: bool = False) -> onnx.ModelProto:
        def declare(name: str, shape: tuple[int, ...] | None) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

        fed = self.feeds if constant_weights else self.feeds | self.weights
        inputs = [declare(name, value.shape) for name, value in fed.items()]
        if lengths:
            inputs.append(
                helper.make_tensor_value_info("lengths", onnx.TensorProto.INT32, [self.batch])
            )
        outputs = ["Y", "Y_h", "Y_c"][: len(self.feeds)]
        operands = ["X", "W", "R", "B", "lengths" * lengths, *list(self.feeds)[1:]]
        graph = helper.make_graph(
            [helper.make_node(self.op, operands, outputs, "cell", **self.attributes)],
            "benchmark",
            inputs,
            [declare(name, None) for name in outputs],
            [numpy_helper.from_array(v, k) for k, v in self.weights.items() if k not in fed],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def workloads() -> list[Shape]:
    with Path(__file__).with_name("workloads.csv").open(encoding="utf-8-sig", newline="") as file:
        sizes = ("steps", "batch", "inputs", "hidden", "directions")
        return [Shape(row["op"], *(int(row[k]) for k in sizes)) for row in csv.DictReader(file)]

"""The least time that one core of this machine could take for a shape, in float32.

It is the cost of a call, plus the input projection at the FMA peak, plus for each step the larger
of its products at that peak and of reading R from the caches that hold it. Linux only.
"""

import functools
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper

import ort_recurrent
import runtimes
from shapes import GATES, Shape


@dataclass(frozen=True)
class Machine:
    flops: float
    cache_bytes: tuple[int, int]  # L1, L2
    bandwidths: tuple[float, ...]  # L1, L2, L3

    def __str__(self) -> str:
        l1, l2, l3 = (f"{rate / 1e9:.0f}" for rate in self.bandwidths)
        return f"{self.flops / 1e9:.0f} GFLOP/s, and {l1}, {l2} and {l3} GB/s from L1, L2 and L3"

    def read_seconds(self, size: int) -> float:
        """Return the time to read so many bytes, with as many as fit in each faster cache."""
        held = np.diff([0, *(min(size, cache) for cache in self.cache_bytes), size])
        return float(np.sum(held / self.bandwidths))

    def seconds(self, shape: Shape) -> float:
        """Return the limit, less the cost of a call."""
        width = GATES[shape.op] * shape.hidden
        per_weight = 2 * shape.batch / self.flops
        step = max(per_weight * width * shape.hidden, self.read_seconds(4 * width * shape.hidden))
        return shape.directions * shape.steps * (per_weight * width * shape.inputs + step)


@functools.cache
def measure_machine() -> Machine:
    def output(*command: object) -> str:
        return subprocess.check_output([str(part) for part in command], text=True)

    l1, l2 = (int(output("getconf", f"LEVEL{name}CACHE_SIZE")) for name in ("1_D", "2_"))
    target = ort_recurrent.cpu_target()
    width = 64 if target.startswith("avx512") else 32 if target.startswith("avx") else 16
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "limit")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", f"-DVECTOR_BYTES={width}"]
        output("c++", *flags, Path(__file__).with_suffix(".cc"), "-o", program)
        flops, *rates = (float(v) * 1e9 for v in output(program, l1 // 2, l2 // 2, 4 * l2).split())
    return Machine(flops, (l1, l2), tuple(rates))


def empty_call(shape: Shape) -> runtimes.Call:
    """Return a call of stock ORT that passes as many tensors in and out, of one value each."""
    names = list(shape.feeds)
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"{name}_out"]) for name in names],
        "empty",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in names],
        [helper.make_tensor_value_info(f"{name}_out", TensorProto.FLOAT, [1]) for name in names],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return runtimes.stock(model, {name: np.zeros(1, np.float32) for name in names}, 1)

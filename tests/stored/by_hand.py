"""Small programs that between them have every instruction and port, whatever the passes emit."""

import numpy as np
import onnx_ir as ir

from ort_recurrent.compiler.graph.geometry import Padding, Sweep
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.instructions.control import Fail, FirstStep
from ort_recurrent.compiler.program.instructions.convolutions import Divisor, Pool
from ort_recurrent.compiler.program.instructions.layers import (
    CausalConv,
    IntegerLinear,
    LinearAttention,
    LogSoftmax,
    QuantizedLinear,
    RepairFourier,
    RepairProduct,
    Softmax,
)
from ort_recurrent.compiler.program.instructions.moves import PadMode
from ort_recurrent.compiler.program.instructions.resampling import (
    Alignment,
    GridSample,
    Interpolation,
    Outside,
    Resize,
    Rounding,
)
from ort_recurrent.compiler.program.instructions.resizing import SizeOf, SizesIn
from ort_recurrent.compiler.program.instructions.searches import Scatter
from ort_recurrent.compiler.program.ports import (
    BackEdge,
    ConcatenatedOutput,
    LastOutput,
    SlicedInput,
    StateOutput,
)
from ort_recurrent.compiler.program.registers import FLOAT, INT64


class Sample(Builder):
    def __init__(self):
        super().__init__()
        self.feeds, self.rng = {}, np.random.default_rng(0)

    def random(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def fed(self, array, shape=None):
        name, array = f"x{len(self.feeds)}", np.asarray(array)
        self.feeds[name] = array
        kind = ir.DataType.from_numpy(array.dtype)
        return self.input(ir.Value(name=name), kind, array.shape if shape is None else shape)

    def giving(self, *registers):
        self.program.outputs += map(LastOutput, registers)
        return self


def elementwise():
    b = Sample()
    x, y, positive = b.fed(b.random(5) * 2), b.fed(b.random(5)), b.fed(abs(b.random(5)) + 0.1)
    i, j = b.fed(np.array([7, -7, 0, 3, -9])), b.fed(np.array([2, 2, 5, -2, -4], np.int32))
    p, q = b.fed(np.array([1, 1, 0, 0, 1], bool)), b.fed(np.array([1, 0, 1, 0, 0], bool))
    both = "Add Sub Mul Div Min Max FMod Less LessOrEqual Greater GreaterOrEqual Equal"
    groups = [
        ("Floor Ceil Round Exp Erf Sin Cos Atan IsNaN IsNonzero Neg Abs Sign", [x]),
        ("Sigmoid Tanh Relu Softsign Softplus Silu", [x]),
        ("Reciprocal Sqrt Log", [positive]),
        (f"{both} PRelu LogAddExp", [x, y]),
        (f"{both} FloorDiv Mod", [i, j]),
        ("Not", [p]),
        ("And Or Xor", [p, q]),
        ("Pow", [positive, y]),
        ("MulAdd", [x, y, positive]),
        ("Clip", [x, -1.0, positive]),
        ("Where", [p, x, y]),
    ]
    results = [b.elementwise(name, *each) for names, each in groups for name in names.split()]
    for name in ("LeakyRelu", "Elu", "HardSigmoid", "Affine"):
        results.append(b.elementwise(name, x, alpha=0.25, beta=0.5))
    results.append(b.elementwise("Quantize", x, 0.03, 3.0, alpha=-128, beta=127))
    results.append(b.elementwise("QuantizationScale", y, positive, alpha=255))
    return b.giving(b.concat([b.cast(each, FLOAT) for each in results], 0))


def tensor_types():
    b = Sample()
    for name in ("float32", "float16", "int8", "uint8", "int32", "int64", "bool"):
        x = b.fed(np.array([0, 2, 100]).astype(name))
        kind = ir.DataType.from_numpy(np.dtype(name))
        halved = b.cast(b.elementwise("Mul", b.cast(x, FLOAT), 0.5), kind)
        b.program.outputs.append(LastOutput(halved, type=kind))
    return b


def moves():
    b = Sample()
    x, count = b.fed(b.random(2, 6)), b.fed(np.array(3))
    b.program.keyed_inputs.append(count)
    indices = b.range(0, count, 1)
    return b.giving(
        b.slice(x, 1, 5, 0, -2),
        b.squeeze(b.transpose(b.unsqueeze(x, [0]), [2, 0, 1]), [1]),
        b.reshape(x, [-1, SizeOf(x, 0), 2]),
        b.expand(b.slice(x, 0, 0, 1), [SizesIn(b.shape(x))]),
        b.concat([b.pad(x, [(1, 2, 1)], mode) for mode in PadMode], 0),
        b.window(x, 1, 2, 2, 3),
        b.gather(x, indices, 1),
        b.gather_elements(x, np.array([[5, 0], [2, 2]]), 1),
        b.put(x, count, b.random(2), 1),
        b.apply(Scatter(), x, b.fed(np.array([[1, -1], [0, 2]])), b.random(2)),
    )


def sums():
    b = Sample()
    x = b.fed(b.random(3, 4))
    folds = ("Sum", "Prod", "Max", "Min", "Mean", "SumSquare")
    return b.giving(
        b.concat([b.reduce(f"Reduce{fold}", x, [1]) for fold in folds], 1),
        b.search("ArgMax", x, 0),
        b.search("ArgMin", x, 1, keepdims=False, last=True),
        b.cumsum(x, 1),
        b.layer_norm(x, [1], 1e-3, b.random(4), b.random(4)),
        b.apply(Softmax((1,)), x),
        b.apply(LogSoftmax((0,)), x),
        b.matmul(x, b.fed(b.random(4, 2))),
        b.linear(x, b.random(2, 4), b.random(2)),
        b.apply(IntegerLinear(), b.fed(np.float32([0, 7, 255])), np.int8([[1, -127, 9]])),
    )


def quantized_products():
    b = Sample()
    weights, zeros = np.int8([[1, -128, 127, 9], [-128, 0, 5, 6]]), np.int8([3, -7])
    operands = b.fed(b.random(3, 4)), b.fed(np.float32(0.02)), 100.0, weights
    return b.giving(
        b.apply(QuantizedLinear(), *operands),
        b.apply(QuantizedLinear(), *operands, zeros, b.random(2) / 50, b.random(2)),
    )


def layers_with_state():
    b = Sample()
    query, key, value, decay, beta = (b.fed(b.random(1, 3, n) / 2) for n in (8, 4, 6, 2, 1))
    state, x = b.fed(b.random(1, 2, 2, 3)), b.fed(b.random(1, 3, 5))
    instructions = [
        b.add_instruction(LinearAttention(4, 2, 0.0), query, key, value, state, decay, beta),
        b.add_instruction(LinearAttention(4, 2, 0.5), query, key, value),
        b.add_instruction(CausalConv(2, 1), x, b.random(3, 1, 3), b.random(3), b.random(1, 3, 4)),
    ]
    return b.giving(*(result for each in instructions for result in each.results))


def repairs():
    b = Sample()
    frames, estimate = b.random(2, 4), b.random(2, 6)
    spoiled, not_finite = frames.copy(), estimate.copy()
    spoiled[1, 2], not_finite[1] = np.inf, np.nan
    signs = np.sign(b.random(6, 4)).astype(np.int8)
    return b.giving(
        b.apply(RepairProduct(), b.fed(not_finite), b.fed(spoiled), signs),
        b.apply(RepairFourier(1, 2, False), b.fed(estimate), b.fed(frames), b.random(4)),
    )


def convolutions():
    b = Sample()
    line, image = b.fed(b.random(1, 2, 7)), b.fed(b.random(1, 2, 4, 5))
    sweeps = Sweep(2, 1, 1, 0), Sweep(1, 2, 0, 1)
    return b.giving(
        b.conv(line, b.random(3, 2, 2), b.random(3), [Sweep(2)], padding=Padding.SAME_LOWER),
        b.conv(image, b.random(4, 1, 2, 2), None, sweeps, groups=2),
        b.conv_transpose(image, b.random(2, 1, 3, 2), b.random(1), sweeps),
        b.apply(Pool("MaxPool", (2, 2), sweeps), image),
        b.apply(
            Pool("AveragePool", (3,), (Sweep(2, 1, 1, 1),), divisor=Divisor.INPUT_AND_PADDING), line
        ),
        b.apply(
            Pool("AveragePool", (3,), (Sweep(3),), ceil_mode=True, divisor=Divisor.WHOLE_WINDOW),
            line,
        ),
    )


def resampling():
    b = Sample()
    image, grid = b.fed(b.random(1, 2, 4, 5)), b.fed(b.random(1, 2, 3, 2))
    samples = [
        b.apply(GridSample(interpolation, outside, aligns_corners), image, grid)
        for interpolation in Interpolation
        for outside in Outside
        for aligns_corners in (False, True)
    ]
    resizes = [Resize(Interpolation.LINEAR, each, Rounding.FLOOR) for each in Alignment]
    resizes += [Resize(Interpolation.NEAREST, Alignment.HALF_PIXEL, each) for each in Rounding]
    targets = np.float32([1, 1, 0.6, 1.5]), np.array([1, 2, 7, 2])
    resized = [
        b.concat([b.apply(each, image, target) for each in resizes], 0) for target in targets
    ]
    return b.giving(b.concat(samples, 0), *resized)


def ports():
    b = Sample()
    x, state = b.fed(b.random(3, 6), [3, 2]), b.fed(b.random(3, 2))
    following = b.elementwise("MulAdd", state, 0.5, x)
    b.program.sliced_inputs.append(SlicedInput(x, 1, part_size=2, stride=2, keeps_axis=True))
    b.program.back_edges.append(BackEdge(state, following))
    b.program.outputs += [
        ConcatenatedOutput(following, 0, stride=-1, empty_shape=(0, 3, 2)),
        StateOutput(state),
    ]
    b.program.max_steps = 100
    return b.giving(x)


def control():
    """Until it is large, a total is either doubled three times by an inner loop, or grows by 1."""
    inner = Builder()
    count, value = inner.input(ir.Value(), INT64, ()), inner.input(ir.Value(), FLOAT, ())
    inner.program.step_count = count
    inner.program.back_edges.append(BackEdge(value, inner.elementwise("Add", value, value)))
    inner.program.outputs.append(StateOutput(value))

    b = Sample()
    steps, total = b.fed(np.array(50)), b.fed(np.array(0.5, np.float32))
    (doubled,) = b.loop(inner.program, {count: b.constant(3), value: total})
    grown = b.choose(b.elementwise("Less", total, 3.0), b.elementwise("Add", total, 1.0), doubled)
    b.program.step_count = steps
    b.program.continue_while = b.elementwise("Less", grown, 1000.0)
    b.program.back_edges.append(BackEdge(total, grown))
    b.program.outputs.append(ConcatenatedOutput(grown, 0))
    return b


def first_step():
    b = Sample()
    x, starts_loop = b.fed(b.random(3, 2), [2]), b.fed(np.array(True))
    b.program.sliced_inputs.append(SlicedInput(x, 0))
    b.program.keyed_inputs.append(starts_loop)
    y = b.choose(b.apply(FirstStep(), starts_loop), b.elementwise("Neg", x), x)
    b.program.outputs.append(ConcatenatedOutput(b.choose(starts_loop, y, b.apply(Fail(), y)), 0))
    return b


SAMPLES = [
    elementwise,
    tensor_types,
    moves,
    sums,
    quantized_products,
    layers_with_state,
    repairs,
    convolutions,
    resampling,
    ports,
    control,
    first_step,
]

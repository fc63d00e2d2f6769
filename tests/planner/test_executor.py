"""The TensorIterator op against the reference interpreter, on random programs."""

import numpy as np
import onnx_ir as ir
import pytest

from graphs import Graph, gru_step
from helpers import enabled, stock
from ort_recurrent import rewrite
from ort_recurrent.compiler.program.builder import Builder
from ort_recurrent.compiler.program.passes import optimize
from ort_recurrent.compiler.program.ports import LastOutput
from ort_recurrent.compiler.program.printer import program_text
from programs import execute
from random_programs import Maker, assert_close
from reference_programs import interpret, widened


def check(made, threads, note):
    types = [port.tensor_type for port in made.program.outputs]
    held = [ir.DataType.INT64 if kind == ir.DataType.INT32 else kind for kind in types]
    expected = list(map(widened, interpret(made.program, made.feeds), held))
    actual = list(map(widened, execute(made.program, made.feeds, threads), held))
    assert_close(actual, expected, f"{note}\n{program_text(made.program)}")


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("batch", range(4))
def test_small_programs(batch, threads):
    for index in range(100):
        seed = 1000 * threads + 100 * batch + index
        made = Maker(seed)
        if index % 2:
            optimize(made.program)
        check(made, threads, f"seed {seed}")


@pytest.mark.parametrize("threads", [1, 3])
def test_programs_that_outgrow_the_caches(threads):
    for seed in range(100 * threads, 100 * threads + 30):
        check(Maker(seed, is_large=True), threads, f"seed {seed}")


@pytest.mark.parametrize("columns", [3, 8, 16, 21, 126])
def test_rows_that_are_read_backwards(columns):
    b = Builder()
    x = b.input(ir.Value(name="x"), ir.DataType.FLOAT, (5, columns))
    b.program.outputs.append(LastOutput(b.slice(x, 1, -1, -1 - columns, -1)))
    values = np.arange(5 * columns, dtype=np.float32).reshape(5, columns)
    np.testing.assert_array_equal(execute(b.program, {"x": values})[0], values[:, ::-1])


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("channels", [2, 20])
def test_long_channels_that_lie_side_by_side_are_normalized(threads, channels):
    b = Builder()
    x = b.input(ir.Value(name="x"), ir.DataType.FLOAT, (30000, channels))
    b.program.outputs.append(LastOutput(b.layer_norm(x, [0], 0.0)))
    values = np.random.default_rng(0).normal(size=x.shape)
    (actual,) = execute(b.program, {"x": values.astype(np.float32)}, threads)
    np.testing.assert_allclose(actual, (values - values.mean(0)) / values.std(0), atol=1e-4)


def test_a_value_wanted_only_for_its_shape_does_not_disturb_known_ones():
    b = Builder()
    x = b.input(ir.Value(name="x"), ir.DataType.FLOAT, (4,))
    counted = b.range(0, b.gather(b.shape(b.elementwise("Neg", x)), 0, 0), 1)
    b.program.outputs.append(LastOutput(b.elementwise("Neg", b.elementwise("Neg", counted))))
    assert execute(b.program, {"x": np.ones(4, np.float32)})[0].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("threads", [1, 2])
def test_each_group_of_a_large_batch_gets_its_own_inputs(threads):
    g = Graph()
    x, h = g.input("x", g.random(5, 200, 40)), g.input("h", g.random(200, 40))

    def step(b, h, x):
        h = gru_step(b, x, h, 40, 40)
        return b.Sin(h), h

    model = g.model(*g.scan(step, [h], [x]))
    actual = enabled(rewrite(model), threads).run(None, g.feeds)
    np.testing.assert_allclose(actual[1], stock(model).run(None, g.feeds)[1], atol=1e-4)

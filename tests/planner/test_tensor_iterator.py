"""The TensorIterator op, on programs written by hand."""

import itertools
import math

import numpy as np
import pytest

from helpers import assert_close
from programs import floats, program, run_iterator


def running_sum(x, state, scale, walk, axis, part=1, out_stride=1):
    """h = h * scale + x[t]; returns every h, and the last twice over."""
    return run_iterator(
        [x, state, scale],
        3,
        **program(("MulAdd", [1, 2, 0])),
        sliced_inputs=[0, axis, *walk, part, 1],
        back_edges=[1, 3],
        concatenated_outputs=[0, 3, axis, out_stride, 0],
        last_outputs=[1, 3],
        state_outputs=[2, 0],
    )


@pytest.mark.parametrize(
    ("axis", "backwards_in", "backwards_out"), list(itertools.product(range(3), [0, 1], [0, 1]))
)
def test_port_maps_match_openvino(axis, backwards_in, backwards_out):
    ov = pytest.importorskip("openvino")
    ops, x = ov.opset13, floats(4, 5, 6)
    part = [1 if i == axis else size for i, size in enumerate(x.shape)]
    values = [x, floats(*part, seed=1), floats(*part, seed=2)]
    inner = [ops.parameter(part, np.float32) for _ in values]
    outer = [ops.parameter(value.shape, np.float32) for value in values]
    result = ops.result(ops.add(ops.multiply(inner[1], inner[2]), inner[0]))
    iterator = ops.tensor_iterator()
    iterator.set_body(ov.Model([result], inner))
    walks = (0, 1, 1, -1), (-1, -1, 1, 0)  # start, stride, part size, end
    iterator.set_sliced_input(inner[0], outer[0].output(0), *walks[backwards_in], axis)
    iterator.set_merged_input(inner[1], outer[1].output(0), result.output(0))
    iterator.set_invariant_input(inner[2], outer[2].output(0))
    every = iterator.get_concatenated_slices(result.output(0), *walks[backwards_out], axis)
    last = iterator.get_iter_value(result.output(0), -1)
    compiled = ov.compile_model(
        ov.Model([every, last], outer), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    every, last = compiled(values).to_tuple()
    walk = (-1, 0, -1) if backwards_in else (0, -1, 1)
    assert_close(
        running_sum(*values, walk, axis, out_stride=1 - 2 * backwards_out), [every, last, last]
    )


@pytest.mark.parametrize(
    ("walk", "part", "starts"),
    [
        ((1, -2, 3), 1, [1, 4, 7]),
        ((0, -1, 2), 2, [0, 2, 4, 6, 8]),
        ((-1, 0, -3), 3, [7, 4, 1]),
        ((2, 6, 1), 4, [2, 3]),
        ((-3, 3, -2), 1, [7, 5, 3]),
    ],
)
def test_parts_of_an_axis(walk, part, starts):
    x, state = floats(3, 10), floats(3, part)
    sums = list(itertools.accumulate((x[:, s : s + part] for s in starts), initial=state))[1:]
    assert_close(
        running_sum(x, state, np.ones(1, np.float32), walk, -1, part),
        [np.hstack(sums), sums[-1], sums[-1]],
    )


def test_zero_steps_return_the_initial_state():
    state = floats(3)
    ports = {
        "sliced_inputs": [0, 0, 0, -1, 1, 1, 0],
        "back_edges": [1, 2],
        **program(("Add", [0, 1])),
    }
    results = run_iterator(
        [floats(0, 3), state],
        2,
        concatenated_outputs=[0, 2, 1, 1, 1],
        state_outputs=[1, 0],
        **ports,
    )
    assert_close(results, [floats(3, 0), state])
    with pytest.raises(Exception, match="no last step"):
        run_iterator([floats(0, 3), state], 1, last_outputs=[0, 2], **ports)


EDGES = np.array(
    [-np.inf, -200, -88, -3, -0.5, -1e-20, 0, 1e-20, 0.3, 0.7, 1, 30, 88.5, 89, np.inf, np.nan],
    np.float32,
)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        *(
            ("Exp", np.exp),
            ("Log", np.log),
            ("Sqrt", np.sqrt),
            ("Reciprocal", np.reciprocal),
            ("Round", np.rint),
        ),
        *(
            ("Floor", np.floor),
            ("Erf", np.vectorize(math.erf)),
            ("Softplus", lambda x: np.logaddexp(x, 0)),
        ),
    ],
)
def test_functions_over_their_whole_range(name, function):
    x = np.concatenate([EDGES, np.linspace(-80, 80, 999, dtype=np.float32), floats(999)])
    (actual,) = run_iterator([x], 1, last_outputs=[0, 1], **program((name, [0])))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            actual, function(x.astype(np.float64)).astype(np.float32), 1e-6, 2e-38
        )


def test_subnormals_are_kept():
    x = np.linspace(-105, -85, 81, dtype=np.float32)
    instructions = ("Exp", [0]), ("Add", [1, 1]), ("Log", [2])
    doubled, logs = run_iterator([x], 2, last_outputs=[0, 2, 1, 3], **program(*instructions))
    np.testing.assert_allclose(doubled, 2 * np.exp(x.astype(np.float64)), 1e-6, 3e-45)
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(logs, np.log(doubled.astype(np.float64)), 1e-6)


@pytest.mark.parametrize("count", [3, 41, 47, 55, 61])
def test_the_mean_of_equal_whole_numbers_is_exact(count):
    x = np.arange(1, 9, dtype=np.float32).repeat(count).reshape(8, count)
    (mean,) = run_iterator([x], 1, last_outputs=[0, 1], **program(("ReduceMean", [0], [0, 1])))
    assert mean.tolist() == list(range(1, 9))


@pytest.mark.parametrize(("name", "function"), [("Min", np.minimum), ("Max", np.maximum)])
def test_extremes_keep_nan(name, function):
    instructions = (name, [0, 1]), (f"Reduce{name}", [2], [0, 1])
    pairs, rows = run_iterator(
        [EDGES[:, None], EDGES], 2, last_outputs=[0, 2, 1, 3], **program(*instructions)
    )
    np.testing.assert_array_equal(pairs, function(EDGES[:, None], EDGES))
    assert np.isnan(rows).all()


@pytest.mark.parametrize("constant", [True, False])
def test_large_products_on_threads(constant):
    x, w = floats(5, 70, 300), floats(500, 300, seed=1) / 17
    instructions = (
        [("Linear", [0, 1])] if constant else [("Transpose", [1], [1, 0]), ("MatMul", [0, 2])]
    )
    ports = {
        "sliced_inputs": [0, 0, 0, -1, 1, 1, 0],
        "concatenated_outputs": [0, 1 + len(instructions), 0, 1, 1],
    }
    assert_close(
        run_iterator([x, w], 1, [1] * constant, 3, **ports, **program(*instructions)), [x @ w.T]
    )


HUGE = 1 << 40


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"format_version": 1000}, "upgrade"),
        (program(("Launch", [0])), "no such instruction"),
        (program(("Add", [0, 2])), "no earlier register 2"),
        (program(("Add", [0, -1])), "no earlier register -1"),
        (program(("Add", [0])), "takes 2 to 2 operands"),
        (program(("Linear", [0, 1])), "must be a constant"),
        (program(("Slice", [0], [0, 0, 1])), "lacks integer 3"),
        (program(("Transpose", [0], [0, 0])), "names an axis twice"),
        (program(("Reshape", [0], [-1, 7])), "cannot become"),
        (program(("Unsqueeze", [0], list(range(65)))), "limit on rank"),
        (program(("Expand", [0], [-1, HUGE, -1, HUGE, -1, 3])), "too large"),
        (program(("Expand", [0], [-1, 1 << 45, -1, 3])), "does not fit in memory"),
        (program(*[("Neg", [0])] * 65537), "65536 instructions at most"),
        ({"operands": [5, 0]}, "wrong count"),
        ({"sliced_inputs": [0, 0, 0, -1, 0, 1, 0]}, "stride must not be 0"),
        ({"sliced_inputs": [0, 5, 0, -1, 1, 1, 0]}, "has no axis 5"),
        ({"sliced_inputs": [0, 0, 0, 9, 1, 1, 0]}, "hold no part"),
        (
            {"sliced_inputs": [0, 0, 0, -1, 1, 1, 0, 1, 0, 0, -1, 1, 1, 0]},
            "gives 3 steps, but input 0 gives 4",
        ),
        ({"back_edges": [0, 2]}, "input 0 has two ports"),
        ({"back_edges": [1, 3]}, "no register"),
        ({"last_outputs": []}, "output 0 has no port"),
    ],
)
def test_a_wrong_program_is_refused(change, expected):
    valid = {
        "sliced_inputs": [0, 0, 0, -1, 1, 1, 0],
        "last_outputs": [0, 2],
        **program(("Add", [0, 1])),
    }
    with pytest.raises(Exception, match=f"TensorIterator node 'iterator'.*{expected}"):
        run_iterator([floats(4, 3), floats(3)], 1, **valid | change)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_a_convolution_without_an_image_is_refused(op):
    convolution = program((op, [-1, 1], [1, 0, 1, 1, 0, 0]))
    with pytest.raises(Exception, match="no earlier register -1"):
        run_iterator([floats(1, 2, 5), floats(2, 2, 3)], 1, [1], last_outputs=[0, 2], **convolution)


@pytest.mark.parametrize("dtype", [np.int8, np.float16])
@pytest.mark.parametrize("greatest", [0, 3, 255])
def test_integer_linear_is_exact_whatever_the_range_of_a_row(dtype, greatest):
    rng = np.random.default_rng(0)
    x, weights = rng.integers(0, greatest + 1, (7, 101)), rng.integers(-127, 128, (19, 101))
    (y,) = run_iterator(
        [x.astype(np.float32), weights.astype(dtype)],
        1,
        constants=[1],
        **program(("IntegerLinear", [0, 1])),
        last_outputs=[0, 2],
    )
    np.testing.assert_array_equal(y, x @ weights.T)

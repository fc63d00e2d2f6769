"""The replaced LSTM, GRU and RNN against the float64 oracle."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import oracle
from helpers import (
    CELLS,
    STANDARD_INPUTS,
    assert_close,
    assert_identical,
    enabled,
    random_case,
    random_tensors,
    run,
    standard_model,
    stock,
)
from ort_recurrent import kernels

ACTIVATIONS = [
    *("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "LeakyRelu", "ThresholdedRelu"),
    *("Elu", "HardSigmoid", "Affine", "ScaledTanh"),
]
EVERYTHING = STANDARD_INPUTS[3:]


@pytest.mark.parametrize("seed", range(240))
def test_random_attributes_and_sizes(seed):
    op, tensors, attributes = random_case(seed)
    fed = {0: STANDARD_INPUTS, 1: ["X", "B"], 2: ["X", "R"]}.get(seed % 7, ["X", "initial_h"])
    model, feeds = standard_model(op, tensors, fed, **attributes)
    session, expected = enabled(model), oracle.run(op, tensors, attributes)
    first = run(session, feeds)
    assert {output.dtype for output in first} == {tensors["X"].dtype}
    assert_close(first, expected, 1e-7 if tensors["X"].dtype == np.float64 else None)
    assert_identical(run(session, feeds), first)


@pytest.mark.parametrize(("op", "attributes"), CELLS)
def test_double_is_computed_in_double(op, attributes):
    tensors = random_tensors(np.random.default_rng(0), op, 9, 3, 5, 11, 1, EVERYTHING, np.float64)
    model, feeds = standard_model(op, tensors, **attributes)
    assert_close(run(enabled(model), feeds), oracle.run(op, tensors, attributes), 1e-13)


def placed(array, offset):
    """Return a copy that starts ``offset`` values into a cache line, with NaN all around it."""
    room = np.full(array.size + 64, np.nan, array.dtype)
    first = (64 + -room.ctypes.data % 64) // array.itemsize + offset
    room[first : first + array.size] = array.ravel()
    return room[first : first + array.size].reshape(array.shape)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("inputs", "hidden"), [(96, 128), (112, 50), (100, 96)])
def test_run_time_weights_give_the_same_bits_at_any_address(inputs, hidden, dtype):
    rng = np.random.default_rng(0)
    tensors = random_tensors(rng, "GRU", 2, 1, inputs, hidden, 1, ["B", "initial_h"], dtype)
    model, feeds = standard_model("GRU", tensors, STANDARD_INPUTS)
    session = enabled(model)
    first = run(session, feeds)
    assert_close(first, oracle.run("GRU", tensors, {}))
    for offset in range(16):
        moved = {name: placed(feeds[name], offset) for name in ("W", "R")}
        assert_identical(run(session, feeds | moved), first)


def activation_of(name, x, **attributes):
    """Return what an RNN with W = 1 and R = 0 makes of ``x``, and what the oracle does."""
    one = np.ones((1, 1, 1), x.dtype)
    tensors = {"X": x.reshape(1, -1, 1), "W": one, "R": 0 * one}
    attributes["activations"] = [name]
    model, feeds = standard_model("RNN", tensors, **attributes)
    with np.errstate(all="ignore"):
        return run(enabled(model), feeds)[0].ravel(), oracle.run("RNN", tensors, attributes)[
            0
        ].ravel()


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(
    "parameters", [{}, {"activation_alpha": [0.75], "activation_beta": [0.25]}]
)
def test_each_activation(name, parameters):
    x = np.array([*np.linspace(-12, 12, 961), -1e30, -200, -88.5, 89, 200, 1e30], np.float32)
    actual, expected = activation_of(name, x, **parameters)
    np.testing.assert_allclose(actual, expected, rtol=3e-7, atol=2.5e-7)


def test_tanh_keeps_its_relative_accuracy_near_zero():
    x = np.geomspace(1e-30, 1, 2000).astype(np.float32)
    np.testing.assert_allclose(*activation_of("Tanh", np.concatenate([x, -x])), rtol=4e-7)


@pytest.mark.parametrize(
    ("name", "exact"), [("Sigmoid", lambda x: 1 / (1 + np.exp(-x))), ("Tanh", np.tanh)]
)
def test_sigmoid_and_tanh_are_within_3e_7(name, exact):
    x = np.linspace(-20, 20, 1_000_001, dtype=np.float32)
    one = np.ones((1, 1, 1), np.float32)
    actual = kernels.RNN(one, 0 * one, activations=[name])(x.reshape(-1, 1, 1))[1].ravel()
    assert np.abs(actual - exact(x.astype(np.float64))).max() < 3e-7


def test_sigmoid_and_tanh_saturate_exactly():
    x = np.array([-np.inf, -100, 100, np.inf], np.float32)
    assert list(activation_of("Sigmoid", x)[0]) == [0, 0, 1, 1]
    assert list(activation_of("Tanh", x)[0]) == [-1, -1, 1, 1]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_passes_through(dtype):
    x = np.arange(65536, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
    normal = ~(np.abs(wide) < np.finfo(np.float32).tiny)
    actual, _ = activation_of("Affine", x[normal])
    np.testing.assert_array_equal(actual.astype(np.float32), wide[normal])


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_nan_reaches_its_own_row_only(op, attributes, dtype):
    tensors = random_tensors(np.random.default_rng(1), op, 4, 3, 5, 9, dtype=dtype)
    model, feeds = standard_model(op, tensors, hidden_size=9, **attributes)
    clean = run(enabled(model), feeds)[0]
    feeds["X"][1, 1, 2] = np.nan
    y = run(enabled(model), feeds)[0]
    assert_close([y], run(stock(model), feeds)[:1])
    assert not np.array_equal(y[1, 0, 1], clean[1, 0, 1])
    assert_identical([y[:, :, ::2], y[0]], [clean[:, :, ::2], clean[0]])


@pytest.mark.parametrize("outputs", [["Y"], ["", "Y_h"], ["", "", "Y_c"], ["Y", "", "Y_c"]])
def test_omitted_outputs(outputs):
    tensors = random_tensors(np.random.default_rng(2), "LSTM", 5, 3, 4, 6, 1, EVERYTHING)
    model, feeds = standard_model("LSTM", tensors, outputs=outputs)
    expected = [
        y for y, name in zip(oracle.run("LSTM", tensors, {}), outputs, strict=False) if name
    ]
    assert_close(run(enabled(model), feeds), expected)


@pytest.mark.parametrize(
    "attributes",
    [
        {"clip": 0.0},
        {"clip": -1.0},
        {"activations": ["Relu", "anything"]},
        {"activation_alpha": [1.0]},
    ],
)
def test_oddities_that_stock_rnn_accepts(attributes):
    tensors = random_tensors(np.random.default_rng(3), "RNN", 3, 2, 4, 5)
    model, feeds = standard_model("RNN", tensors, hidden_size=5, **attributes)
    assert_close(run(enabled(model), feeds), run(stock(model), feeds))


# Each reaches another schedule: steps, rows, inputs, hidden units, directions.
SCHEDULES = [
    (1, 1, 400, 400, 1),
    (30, 1, 20, 300, 1),
    (300, 1, 300, 20, 1),
    (600, 1, 20, 40, 1),
    (150, 1, 700, 4, 1),
    (90, 2, 700, 16, 1),
    (400, 1, 306, 32, 1),
    (30, 3, 40, 130, 2),
    (20, 16, 30, 40, 1),
    (3, 230, 10, 33, 2),
]


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("sizes", SCHEDULES)
def test_threads_change_no_bit(op, attributes, sizes):
    rng = np.random.default_rng(4)
    tensors = random_tensors(rng, op, *sizes, optional=EVERYTHING[:-1])
    tensors["sequence_lens"][0] = sizes[0]
    attributes = {**attributes, "direction": "bidirectional" if sizes[-1] == 2 else "forward"}
    model, feeds = standard_model(op, tensors, **attributes)
    alone = run(enabled(model), feeds)
    assert_close(alone, oracle.run(op, tensors, attributes))
    for threads in (2, 7):
        session = enabled(model, threads)
        for _ in range(3):
            assert_identical(run(session, feeds), alone)


def test_larger_teams_than_this_machine_has_cores_for():
    test = f"{__file__}::test_threads_change_no_bit"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", test],
        env=os.environ | {"ORT_RECURRENT_MACHINE": "32768,1048576,8"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("hidden", [1, 3, 8, 12, 17, 34])
@pytest.mark.parametrize("optional", [(), ("B",)])
def test_many_inputs_for_a_partly_filled_vector(op, attributes, hidden, optional):
    tensors = random_tensors(np.random.default_rng(6), op, 20, 3, 300, hidden, optional=optional)
    results = run(enabled(standard_model(op, tensors, **attributes)[0]), {"X": tensors["X"]})
    assert_close(results, oracle.run(op, tensors, attributes))
    # Weights that are given at run time keep a panel for each gate.
    model, feeds = standard_model(op, tensors, fed=tuple(tensors), **attributes)
    assert_identical(run(enabled(model), feeds), results)


def test_a_row_does_not_depend_on_its_batch():
    tensors = random_tensors(np.random.default_rng(5), "LSTM", 6, 11, 300, 70)
    session = enabled(standard_model("LSTM", tensors)[0])
    whole = session.run(["Y"], {"X": tensors["X"]})[0]
    for rows in (slice(0, 1), slice(3, 5), slice(4, 9)):
        assert_identical(session.run(["Y"], {"X": tensors["X"][:, rows]}), [whole[:, :, rows]])


def test_eight_threads_share_a_session_with_changing_shapes():
    rng = np.random.default_rng(6)
    tensors = random_tensors(rng, "GRU", 1, 1, 40, 150, 2)
    model, _ = standard_model("GRU", tensors, direction="bidirectional")
    inputs = [rng.normal(size=(*rng.integers(1, 20, 2), 40)).astype(np.float32) for _ in range(200)]
    alone, shared = enabled(model), enabled(model, threads=2)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: shared.run(None, {"X": x}), inputs))
    for x, result in zip(inputs, results, strict=True):
        assert_identical(result, alone.run(None, {"X": x}))

"""The NumPy classes."""

import sys
import threading

import numpy as np
import pytest

import oracle
from helpers import (
    CELLS,
    STANDARD_INPUTS,
    assert_close,
    assert_identical,
    own_outputs,
    own_tensors,
    random_tensors,
)
from ort_recurrent import kernels


def split(tensors):
    weights = {name: tensors[name] for name in tensors.keys() & set("WRBP")}
    return weights, {name: tensors[name] for name in tensors.keys() - weights.keys()}


@pytest.mark.parametrize(("op", "attributes"), CELLS)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_against_the_oracle(op, attributes, direction, dtype):
    attributes = {**attributes, "direction": direction, "clip": 2}
    directions = 1 + (direction == "bidirectional")
    rng = np.random.default_rng(0)
    tensors = random_tensors(rng, op, 6, 3, 5, 19, directions, STANDARD_INPUTS, dtype)
    weights, inputs = split(own_tensors(op, tensors, attributes))
    actual = getattr(kernels, op)(**weights, **attributes)(**inputs)
    assert actual[0].dtype == dtype
    assert_close(actual, own_outputs(oracle.run(op, tensors, attributes)))


def test_any_strides_and_byte_order():
    tensors = random_tensors(np.random.default_rng(1), "LSTM", 6, 3, 5, 7, 2, STANDARD_INPUTS)
    weights, inputs = split(own_tensors("LSTM", tensors, {}))
    expected = kernels.LSTM(**weights)(**inputs)

    def unaligned(array):
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)

    for disguise in (
        np.asfortranarray,
        unaligned,
        lambda array: np.repeat(array[..., ::-1], 2, -1)[..., ::-2],
        lambda array: array.astype(array.dtype.newbyteorder()),
    ):
        layer = kernels.LSTM(**{name: disguise(value) for name, value in weights.items()})
        assert_identical(layer(**{name: disguise(v) for name, v in inputs.items()}), expected)


def test_weights_are_copied():
    w, r, x = (np.ones(shape, np.float32) for shape in [(1, 2, 3), (1, 2, 2), (1, 1, 3)])
    layer = kernels.RNN(w, r, activations=["Relu"])
    w[:] = 0
    assert layer(x)[1].tolist() == [[[3, 3]]]


def test_the_gil_is_released():
    layer = kernels.RNN(np.zeros((1, 512, 1), np.float32), np.zeros((1, 512, 512), np.float32))
    x, events = np.zeros((1, 5000, 1), np.float32), []
    interval = sys.getswitchinterval()
    # The interpreter now never takes the GIL from a thread; the thread must give it up.
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=lambda: (layer(x), events.append("worker")))
        worker.start()
        events.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert events == ["main", "worker"]


def test_errors():
    w, r = np.zeros((1, 6, 3), np.float32), np.zeros((1, 6, 2), np.float32)
    with pytest.raises(ValueError, match=r"LSTM: input R must have shape \[1, 8, 2\]"):
        kernels.LSTM(w, r)
    with pytest.raises(TypeError, match="directon"):
        kernels.GRU(w, r, directon="reverse")
    layer = kernels.GRU(w, r)
    with pytest.raises(ValueError, match=r"GRU: input X must have shape \[1, 4, 3\]"):
        layer(np.zeros((1, 4, 2), np.float32))
    with pytest.raises(ValueError, match="must both be float64 or neither"):
        layer(np.zeros((1, 4, 3)))
    with pytest.raises(ValueError, match="but is 5 in row 0"):
        layer(np.zeros((1, 4, 3), np.float32), lengths=[5])
    with pytest.raises(TypeError, match="complex64"):
        layer(np.zeros((1, 4, 3), np.complex64))

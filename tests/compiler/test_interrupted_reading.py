"""A signal handler's exception gets out of the library that reads a model."""

import signal

import onnx_ir as ir
import pytest

import ort_recurrent
from session_models import gru_step

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX")


@pytest.fixture(autouse=True)
def time_limit():
    def handler(number, frame):
        raise ValueError("time is up")

    before = signal.signal(signal.SIGUSR1, handler)
    yield
    signal.signal(signal.SIGUSR1, before)


def test_one_raised_while_a_tensor_is_read_comes_out(monkeypatch):
    model = gru_step()
    monkeypatch.setattr(
        ir.serde.TensorProtoTensor, "__init__", lambda *_: signal.raise_signal(signal.SIGUSR1)
    )
    with pytest.raises(ValueError, match="time is up"):
        ort_recurrent.rewrite(model)


def test_one_that_the_caller_is_handling_is_not_raised_again():
    damaged = gru_step()
    damaged.graph.initializer[0].data_type = 999
    try:
        signal.raise_signal(signal.SIGUSR1)
    except ValueError:
        assert ort_recurrent.rewrite(damaged) == damaged

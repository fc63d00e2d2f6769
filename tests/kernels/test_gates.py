"""Gate orders, and bringing weights from PyTorch."""

import itertools

import numpy as np
import pytest

from helpers import assert_close
from ort_recurrent import convert_gates, kernels

LSTM_ORDERS = ["FICO", "ICOF", "IFCO", "IFOC", "IOFC", "ICFO"]


@pytest.mark.parametrize(
    ("source", "target"),
    [*itertools.product(LSTM_ORDERS, repeat=2), ("zrh", "RZH"), ("Rzh", "zrh")],
)
def test_blocks_follow_their_letters(source, target):
    def blocks(order):
        return np.repeat([[ord(letter) for letter in order.upper()]], 2, axis=1)

    np.testing.assert_array_equal(
        convert_gates(blocks(source), source, target, axis=-1), blocks(target)
    )


def test_errors():
    with pytest.raises(ValueError, match="both must be LSTM orders"):
        convert_gates(np.zeros(12), "rzh")
    with pytest.raises(ValueError, match="size 6, which is not 4 equal gates"):
        convert_gates(np.zeros(6), "ifco")


@pytest.mark.parametrize(
    ("kind", "options"), [("LSTM", {}), ("LSTM", {"proj_size": 3}), ("GRU", {})]
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_weights_from_pytorch(kind, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module, x = getattr(torch.nn, kind)(4, 6, batch_first=True, **options), torch.randn(2, 5, 4)
    orders = ("ifco", "fico") if kind == "LSTM" else ("rzh", "zrh")
    given = {name: value.numpy() for name, value in module.state_dict().items()}
    w, r, wb, rb = (convert_gates(value, *orders)[None] for value in list(given.values())[:4])
    if kind == "LSTM":
        layer = kernels.LSTM(
            w, r, wb + rb, projection=given["weight_hr_l0"][None] if options else None
        )
    else:
        layer = kernels.GRU(
            w, r, np.hstack([(wb + rb)[:, :12], wb[:, 12:], rb[:, 12:]]), linear_before_reset=True
        )
    assert_close([layer(x.numpy())[0][:, 0]], [module(x)[0].detach().numpy()])

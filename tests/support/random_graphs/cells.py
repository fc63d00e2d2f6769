"""Standard recurrent nodes with random weights, for the families that need one."""

from helpers import CELLS, random_tensors


def add_cell(dice, g, steps, inputs, hidden, states=("", "")):
    """Add an LSTM, GRU or RNN over [time, rows, inputs]. Return Y, and the last H and C.

    A node that has no C gives back the one in ``states``."""
    op, attributes = dice.pick(*CELLS)
    tensors = random_tensors(dice.rng, op, 1, 1, inputs, hidden)
    count = 2 if op == "LSTM" else 1
    weights = tensors["W"], tensors["R"], tensors["B"] if dice.chance(0.8) else ""
    results = getattr(g, op)(
        steps, *weights, "", *states[:count], hidden_size=hidden, outputs=1 + count, **attributes
    )
    return *results, *states[count:]

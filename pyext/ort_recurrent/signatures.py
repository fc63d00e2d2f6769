"""The inputs of the recurrent ops, in order, under one set of names."""

DOMAIN = "ort_recurrent"
FORMAT_VERSION = 1

GATE_COUNT = {"LSTM": 4, "GRU": 3, "RNN": 1}
MATRICES = ("W", "R", "projection")

_STANDARD = ("X", "W", "R", "B", "lengths", "H0", "C0", "P")
_SEQUENCE = (
    *("X", "H0", "C0", "lengths", "W", "R", "B", "P", "projection", "mask"),
    *("W_scale", "R_scale", "projection_scale"),
)
_LSTM_ONLY = {"C0", "P", "projection", "projection_scale"}
_CELL = tuple(name for name in _SEQUENCE if name not in ("lengths", "mask"))

INPUTS = {
    kind + form: tuple(name for name in names if kind == "LSTM" or name not in _LSTM_ONLY)
    for kind in GATE_COUNT
    for form, names in (("", _STANDARD), ("Sequence", _SEQUENCE), ("Cell", _CELL))
}

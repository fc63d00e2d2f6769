"""The names of our ops, and of their inputs and attributes."""

DOMAIN = "ort_recurrent"
FORMAT_VERSION = 3

# A program's node has the second name if it has `output_types`.
PROGRAM_OPS = ("TensorIterator", "TypedTensorIterator")

GATE_COUNT = {"LSTM": 4, "GRU": 3, "RNN": 1}
# The standard ops whose kernels `enable` replaces.
REPLACED_OPS = frozenset({*GATE_COUNT, "LinearAttention", "CausalConvWithState"})
QUANTIZED_LSTM = "com.microsoft.DynamicQuantizeLSTM"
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

STANDARD_ATTRIBUTES = {
    *("activation_alpha", "activation_beta", "activations", "clip", "direction", "hidden_size"),
    *("input_forget", "layout", "linear_before_reset"),
}
ATTRIBUTES = STANDARD_ATTRIBUTES | {
    *("activations_alpha", "activations_beta", "broadcast_rows", "empty_rows", "format_version"),
    *("gate_order", "masked_output", "non_finite", "reverse_y", "split_bias"),
    *(f"{tensor}_layout" for tensor in ("x", "state", "final_state", "y", "mask")),
}
PROGRAM_ATTRIBUTES = {
    *("format_version", "max_steps", "instructions", "operands", "integers", "floats"),
    *("sliced_inputs", "back_edges", "concatenated_outputs", "last_outputs", "state_outputs"),
    *("input_types", "output_types", "keyed_inputs", "empty_shapes"),
    *("step_count", "continue_while"),
}

"""Gate orders, and moving weights between them."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

_FAMILIES = (("fico", "icof", "ifco", "ifoc", "iofc", "icfo"), ("zrh", "rzh"))


def convert_gates(
    array: ArrayLike, source: str, target: str = "fico", axis: int = 0
) -> NDArray[Any]:
    """Return a copy of ``array`` with its gate blocks along ``axis`` in another order.

    LSTM orders are FICO (ours), IOFC (ONNX), IFCO (PyTorch, Keras), IFOC, ICFO and ICOF. GRU orders
    are ZRH (ours, ONNX, Keras) and RZH (PyTorch). Letter case does not matter.
    """
    source, target = source.lower(), target.lower()
    if not any(source in family and target in family for family in _FAMILIES):
        lstm, gru = (", ".join(family).upper() for family in _FAMILIES)
        raise ValueError(
            f"cannot convert gates from {source.upper()!r} to {target.upper()!r}: "
            f"both must be LSTM orders ({lstm}) or both GRU orders ({gru})"
        )
    values = np.asarray(array)
    size = np.moveaxis(values, axis, 0).shape[0]
    if size % len(source):
        raise ValueError(f"axis {axis} has size {size}, which is not {len(source)} equal gates")
    blocks = np.split(values, len(source), axis)
    return np.concatenate([blocks[source.index(gate)] for gate in target], axis)

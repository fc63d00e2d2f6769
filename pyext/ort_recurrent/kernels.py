"""The recurrent kernels on NumPy arrays: pack the weights once, call many times.

Tensors are those of ``LSTMSequence``, ``GRUSequence`` and ``RNNSequence``: X is [N, T, I], states
are [N, D, H] and Y is [N, D, T, H], with gates in FICO or ZRH order. A call releases the GIL and
runs on the calling thread; any number of threads may share one object.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ort_recurrent._core import Layer as CoreLayer
from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.precision import WeightType, check_weight_type, shrink
from ort_recurrent.base.signatures import INPUTS, MATRICES

__all__ = ["GRU", "LSTM", "RNN"]

Array = NDArray[Any]


class Attributes(TypedDict, total=False):
    """The sequence ops' attributes. ``direction`` defaults to what W's first axis implies."""

    hidden_size: int
    direction: str
    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]
    clip: float | None
    gate_order: str
    x_layout: str
    y_layout: str
    state_layout: str
    masked_output: Literal["zero", "previous", "state"]
    empty_rows: Literal["zero", "initial"]


def _plain(value: ArrayLike | None) -> Array | None:
    """Return the array contiguous, aligned and in this machine's byte order."""
    if value is None:
        return None
    array = np.asarray(value)
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _typed(name: str, value: Any) -> object:
    if name not in Attributes.__annotations__:
        raise TypeError(f"unexpected keyword argument {name!r}")
    if name in ("activation_alpha", "activation_beta"):
        return [float(item) for item in np.ravel(value)]
    return float(value) if name == "clip" else value


class _Layer:
    def __init__(
        self,
        kind: str,
        tensors: Mapping[str, ArrayLike | None],
        weights: WeightType | None,
        attributes: Mapping[str, Any],
        **flags: bool,
    ) -> None:
        check_weight_type(weights)
        self._op = f"{kind}Sequence"
        arrays = {name: _plain(value) for name, value in tensors.items()}
        for name, array in list(arrays.items()):
            if weights is None or array is None:
                continue
            arrays[name], scales = shrink(array, weights if name in MATRICES else "float32", name)
            arrays[f"{name}_scale"] = scales
        settings = {k: _typed(k, v) for k, v in attributes.items() if v is not None}
        settings |= {name: int(flag) for name, flag in flags.items()}
        if np.asarray(tensors["W"]).shape[:-2] == (2,):
            settings.setdefault("direction", "bidirectional")
        try:
            self._layer = CoreLayer(self._op, settings, [arrays.get(n) for n in INPUTS[self._op]])
        except ValueError as error:
            reraise_interrupt(error)
            raise ValueError(f"{kind}: {error}") from None

    def _run(self, **inputs: ArrayLike | None) -> list[Array]:
        if (lengths := inputs["lengths"]) is not None and np.asarray(lengths).dtype.kind in "iu":
            inputs["lengths"] = np.asarray(lengths, np.int64)
        try:
            return self._layer.run([_plain(inputs.get(name)) for name in INPUTS[self._op]])
        except ValueError as error:
            reraise_interrupt(error)
            raise ValueError(f"{type(self).__name__}: {error}") from None


class LSTM(_Layer):
    """W is [D, 4H, I], R is [D, 4H, H], B is [D, 4H] and the peepholes P are [D, 3H].

    With a ``projection`` [D, S, H], h has S values and R is [D, 4H, S].
    """

    def __init__(
        self,
        W: ArrayLike,
        R: ArrayLike,
        B: ArrayLike | None = None,
        P: ArrayLike | None = None,
        *,
        projection: ArrayLike | None = None,
        input_forget: bool = False,
        weights: WeightType | None = None,
        **attributes: Unpack[Attributes],
    ) -> None:
        tensors = {"W": W, "R": R, "B": B, "P": P, "projection": projection}
        super().__init__("LSTM", tensors, weights, attributes, input_forget=input_forget)

    def __call__(
        self,
        X: ArrayLike,
        H0: ArrayLike | None = None,
        C0: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> tuple[Array, Array, Array]:
        """Return Y, Ho and Co, in the type of X."""
        y, h, c = self._run(X=X, H0=H0, C0=C0, lengths=lengths, mask=mask)
        return y, h, c


class _LayerWithOneState(_Layer):
    def __call__(
        self,
        X: ArrayLike,
        H0: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> tuple[Array, Array]:
        """Return Y and Ho, in the type of X."""
        y, h = self._run(X=X, H0=H0, lengths=lengths, mask=mask)
        return y, h


class GRU(_LayerWithOneState):
    """W is [D, 3H, I], R is [D, 3H, H] and B is [D, 3H], or [D, 4H] with linear_before_reset."""

    def __init__(
        self,
        W: ArrayLike,
        R: ArrayLike,
        B: ArrayLike | None = None,
        *,
        linear_before_reset: bool = False,
        weights: WeightType | None = None,
        **attributes: Unpack[Attributes],
    ) -> None:
        tensors = {"W": W, "R": R, "B": B}
        super().__init__(
            "GRU", tensors, weights, attributes, linear_before_reset=linear_before_reset
        )


class RNN(_LayerWithOneState):
    """W is [D, H, I], R is [D, H, H] and B is [D, H]."""

    def __init__(
        self,
        W: ArrayLike,
        R: ArrayLike,
        B: ArrayLike | None = None,
        *,
        weights: WeightType | None = None,
        **attributes: Unpack[Attributes],
    ) -> None:
        super().__init__("RNN", {"W": W, "R": R, "B": B}, weights, attributes)

"""Steps that change their large caches in place: they append, slide, or write at a position.

The caches are lent to the model's one node (csrc/base/loans.h), which says whether it can leave
each where it lies. A cache stays an ordinary array, though with gaps in its memory.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ort_recurrent._core import CacheLender
from ort_recurrent.base.pool_costs import LEAST_CACHE_BYTES, LEAST_LENT_BYTES
from ort_recurrent.runtime.sessions.internals import core_of, kept_on
from ort_recurrent.runtime.streams.model import StreamModel

_NO_AXIS = -1  # a cache without room, which is only written into
_MOST_TRIALS = 4  # for one cache, since each costs a part of a plan


class _Offer(NamedTuple):
    lender: CacheLender
    axes: dict[str, list[int]]  # for each cache, the axis that has room, and others to try
    fetched: list[str]
    order: list[int]  # of the wanted outputs, among the fetched ones and then the caches


class LentCaches:
    """Finds the states that a model can change in place, by offering them, and runs such steps.

    It does so once there is a byte of them for every ``weights_for_a_byte`` of weights.
    """

    def __init__(self, model: StreamModel, weights_for_a_byte: int) -> None:
        self._model, self._weights_for_a_byte = model, weights_for_a_byte
        self._is_possible = kept_on(model.session).is_one_node
        self._least_bytes = LEAST_LENT_BYTES
        self._offer: _Offer | None = None
        self._reviewed_bytes = 0  # of the state, when its caches were last chosen

    def may_lend(self, state: Iterable[Any]) -> bool:
        """Return whether `try_run` would offer some of this state."""
        return self._is_possible and _bytes_of(state) >= self._least_bytes

    def try_run(
        self, feeds: dict[str, Any], pairs: Mapping[str, str], wanted: list[str]
    ) -> list[Any] | None:
        """Return the ``wanted`` outputs, which must always be the same, or None if nothing ran.

        A step may have written into the arrays of the state. `take_back` undoes that.
        """
        size = _bytes_of(map(feeds.get, pairs)) if self._is_possible else 0
        if size < self._least_bytes:
            return None
        core, offer = core_of(self._model.session), self._offer
        if offer is None:
            # Offering nothing shows how many weights there are.
            offer = self._offer = _offer_of({}, pairs, wanted)
            results = offer.lender.run(partial(core.run, wanted), feeds)
            worthwhile = offer.lender.weight_bytes // self._weights_for_a_byte
            self._least_bytes = max(self._least_bytes, worthwhile)
            return list(results)
        if size >= 2 * self._reviewed_bytes:
            axes = self._candidates(feeds, pairs, wanted) | offer.axes
            offer, self._reviewed_bytes = _offer_of(axes, pairs, wanted), size
        while offer.axes:
            self._offer = offer
            results = offer.lender.run(partial(core.run, offer.fetched), {**feeds})
            if isinstance(results, list):
                return [results[index] for index in offer.order]
            offer = _offer_of(_without_first_axes(offer.axes, results), pairs, wanted)
        self._offer, self._least_bytes = offer, 2 * max(size, self._reviewed_bytes)
        return None

    def _candidates(
        self, feeds: Mapping[str, Any], pairs: Mapping[str, str], wanted: list[str]
    ) -> dict[str, list[int]]:
        """Return the states worth offering, each with the axes that may be its time."""
        if len(wanted) == len(pairs):
            return {}  # ORT must be asked for something
        candidates = {}
        for name, output in pairs.items():
            value, declared = feeds[name], self._model.ports[name].shape
            is_large = value.dtype == np.float32 and value.nbytes >= LEAST_CACHE_BYTES
            if not is_large or wanted.count(output) > 1:
                continue
            axes = [axis for axis, size in enumerate(value.shape) if size > 1]
            axes.sort(key=value.shape.__getitem__, reverse=True)
            fixed = [axis for axis in axes if declared and isinstance(declared[axis], int)]
            free = [axis for axis in axes if axis not in fixed]
            candidates[name] = [*free[:2], _NO_AXIS, *fixed][:_MOST_TRIALS]
        return candidates


def _bytes_of(state: Iterable[Any]) -> int:
    size = 0
    for value in state:
        size += value.nbytes
    return size


def _without_first_axes(axes: dict[str, list[int]], names: Collection[str]) -> dict[str, list[int]]:
    left = {name: own[1:] if name in names else own for name, own in axes.items()}
    return {name: own for name, own in left.items() if own}


def _offer_of(axes: dict[str, list[int]], pairs: Mapping[str, str], wanted: list[str]) -> _Offer:
    lent = [pairs[name] for name in axes]
    fetched = [output for output in wanted if output not in lent]
    lender = CacheLender([(name, pairs[name], own[0]) for name, own in axes.items()])
    return _Offer(lender, axes, fetched, [*map([*fetched, *lent].index, wanted)])

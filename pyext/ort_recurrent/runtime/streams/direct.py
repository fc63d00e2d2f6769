"""Steps that are not bound, and cost no more than calls by hand: they copy no state."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ort_recurrent.runtime.session_options import runs_on_cpu
from ort_recurrent.runtime.sessions.internals import core_of
from ort_recurrent.runtime.streams.caches import LentCaches
from ort_recurrent.runtime.streams.model import StreamModel


class DirectStep:
    """Calls a session's core on arrays that need no checks, and hands its results on as state."""

    @staticmethod
    def can_run(model: StreamModel, pairs: Mapping[str, str]) -> bool:
        """Return whether nothing is lost by skipping the session's `run`, and its fallback."""
        is_on_cpu = runs_on_cpu(model.session.get_providers())
        types = {port.name: port.type for port in model.session.get_outputs()}
        keeps_types = all(model.ports[name].type == types[output] for name, output in pairs.items())
        is_own = model.gives_new_state(pairs) and not model.echoed_inputs
        return is_on_cpu and keeps_types and is_own

    def __init__(
        self,
        model: StreamModel,
        inputs: Collection[str],
        pairs: Mapping[str, str],
        caches: LentCaches,
    ) -> None:
        self._pairs, self.caches = pairs, caches
        self._session, self._inputs = model.session, frozenset(inputs)
        self.is_late = model.is_late
        self.states = list(pairs)
        self.outputs = [name for name in model.output_names if name not in pairs.values()]
        self._fetched = [*pairs.values(), *self.outputs]
        self._changing: frozenset[str] = frozenset()
        self.has_changed_shape = False  # of any state, in the last run

    def shapes_of(self, inputs: Mapping[str, Any]) -> list[tuple[int, ...]] | None:
        """Return the inputs' shapes, or None unless all are the usual arrays, and not empty."""
        if inputs.keys() != self._inputs:
            return None
        shapes = []
        for value in inputs.values():
            if type(value) is not np.ndarray or not value.size:
                return None
            shapes.append(value.shape)
        return shapes

    def run(self, feeds: dict[str, Any]) -> list[Any] | None:
        """Return the next states and then the other outputs.

        Return None if a state changes its shape, unless `allow` has let it. Whoever goes on from
        the old state, as then or after an error, must first call `take_back` on it.
        """
        results = self.caches.try_run(feeds, self._pairs, self._fetched)
        if results is None:
            results = core_of(self._session).run(self._fetched, feeds, None)
        self.has_changed_shape = False
        for index, name in enumerate(self.states):
            if results[index].shape != feeds[name].shape:
                if name not in self._changing or _spreads(feeds[name].shape, results[index].shape):
                    return None
                self.has_changed_shape = True
        return results

    def allow(self, changing: Collection[str]) -> None:
        """Let these states change their shapes, as a plain step has seen them do."""
        self._changing = self._changing.union(changing)


def _spreads(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Return whether only axes of size 1 have changed, as they do when a batch grows."""
    return all(before in (1, after) for before, after in zip(old, new, strict=False))

"""Work out the shapes of the state that a first step starts from, and the output that feeds each.

A free axis takes its size from an input's axis of the same name. Failing that, it takes the size
that the model accepts and gives back, which is found by trying. If there is none, the state is one
that changes its shape, or one whose size only the graph shows.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.runtime.streams.model import (
    Arrays,
    StreamModel,
    dtype_of,
    multiple_in,
    without_state,
)
from ort_recurrent.runtime.streams.pairs import (
    UnclearState,
    pairs_from_trial,
    pairs_without_running,
)
from ort_recurrent.runtime.streams.source import forced_sizes_of, is_gone

_Shapes = dict[str, list[int | None]]


class FirstState(NamedTuple):
    values: Arrays
    pairs: dict[str, str]
    # The axes whose sizes a trial step changed, by state.
    changing: dict[str, list[int]]
    # The shapes of that step's outputs, other than the state.
    output_shapes: dict[str, tuple[int, ...]]


def first_state(
    model: StreamModel,
    names: Collection[str],
    inputs: Mapping[str, Any],
    given: Arrays,
    known_pairs: Mapping[str, str],
) -> FirstState:
    """Return the state, which is zero unless it is ``given``. Raises ValueError if unclear."""
    return _Search(model, names, inputs, given, known_pairs).find()


class _Search:
    def __init__(
        self,
        model: StreamModel,
        names: Collection[str],
        inputs: Mapping[str, Any],
        given: Arrays,
        known_pairs: Mapping[str, str],
    ) -> None:
        self._model, self._inputs, self._given = model, inputs, given
        self._pairs = pairs_without_running(model, names, known_pairs)
        self._failure: Exception | None = None
        seen = sizes_of_free_axes(model, {**inputs, **given})
        declared = {name: model.ports[name].shape for name in names if name not in given}
        self._fixed = {n: [size_by_name(dim, {}) for dim in dims] for n, dims in declared.items()}
        self._named = {n: [size_by_name(dim, seen) for dim in dims] for n, dims in declared.items()}
        candidates = {size for sizes in seen.values() for size in sizes if size}
        has_one = any(1 in np.shape(value) for value in inputs.values())
        self._candidates = sorted(candidates | {1} if has_one else candidates)

    def find(self) -> FirstState:
        unsized = [name for name, shape in self._named.items() if None in shape]
        # A trial of a model that cannot be read might take its random draws.
        if not unsized and (self._only_batches_are_free() or is_gone(self._model.session)):
            return self._as_named()
        steady = list(self._steady_states(self._candidates if unsized else [1]))
        if len(steady) == 1 and not (unsized and self._is_a_full_cache(steady[0])):
            return steady[0]
        if len(steady) <= 1 and (found := self._changing_or_forced_state()):
            return found
        if isinstance(self._failure, UnclearState) and not steady and self._candidates:
            raise self._failure
        if not unsized:
            return self._as_named()  # the step itself will show what is wrong
        message = (
            f"the size of the state {unsized[0]!r}, of shape {self._model.ports[unsized[0]].shape},"
            f" is not clear: of the candidates {self._candidates}, the model keeps {len(steady)}. "
            "Give it in the step if it is not state, or pass initial={input: array}"
        )
        if self._failure and not steady:
            message += f", or fix this: {self._failure}"
        raise ValueError(message) from self._failure

    def _as_named(self) -> FirstState:
        state = self._zeros(self._named, 1)
        if self._pairs.keys() == state.keys():
            return FirstState(state, self._pairs, {}, {})
        return self._run(state)

    def _only_batches_are_free(self) -> bool:
        """Return whether no axis can be a cache's, which may have the name of the input's time."""
        for name in (*self._given, *self._named):
            pair, dims = self._model.recorded.get(name), self._model.ports[name].shape
            free = {axis for axis, dim in enumerate(dims) if not isinstance(dim, int)}
            if free - {pair.batch_axis if pair else None}:
                return False
        return True

    def _zeros(self, shapes: _Shapes, size: int) -> Arrays:
        state = dict(self._given)
        for name, shape in shapes.items():
            sizes = [size if dim is None else dim for dim in shape]
            state[name] = np.zeros(sizes, dtype_of(self._model.ports[name]))
        return state

    def _run(self, state: Arrays) -> FirstState:
        outputs = self._model.run_trial({**self._inputs, **state})
        pairs = pairs_from_trial(self._model, self._inputs, state, outputs, self._pairs)
        changing = {}
        for name, value in state.items():
            sizes = zip(value.shape, np.shape(outputs[pairs[name]]), strict=False)
            if axes := [axis for axis, (old, new) in enumerate(sizes) if old != new]:
                changing[name] = axes
        shapes = {
            n: getattr(each, "shape", ()) for n, each in without_state(outputs, pairs).items()
        }
        return FirstState(state, pairs, changing, shapes)

    def _try(self, state: Arrays) -> FirstState | None:
        try:
            return self._run(state)
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            if self._failure is None or isinstance(error, UnclearState):
                self._failure = error
            return None

    def _steady_states(self, sizes: list[int]) -> Iterator[FirstState]:
        for size in sizes:
            found = self._try(self._zeros(self._named, size))
            if found and not self._changes(found):
                yield found
                if size == 1:  # a batch of one broadcasts, so any other size would be kept too
                    return

    def _is_a_full_cache(self, steady: FirstState) -> bool:
        """Return whether the size that the model keeps is only the most that a cache grows to."""
        guesses = (
            steady.values[name].shape[shape.index(None)]
            for name, shape in self._named.items()
            if None in shape
        )
        if max(guesses) == 1:
            return False
        empty = self._try(self._zeros(self._named, 0))
        return empty is not None and self._changes(empty) and not self._starts_too_short(empty)

    def _changes(self, found: FirstState) -> bool:
        """Return whether the step changes the shape of a state that was not given."""
        return not found.changing.keys().isdisjoint(self._named)

    def _settled(self, found: FirstState) -> FirstState | None:
        """Return the second step's state, if that step keeps its shapes."""
        outputs = self._model.run_trial({**self._inputs, **found.values})
        second = self._try({name: np.asarray(outputs[out]) for name, out in found.pairs.items()})
        return second if second and not self._changes(second) else None

    def _starts_too_short(self, found: FirstState) -> bool:
        """Return whether the state fills at once, and until then gives outputs of other shapes.

        A convolution takes too short a history without complaint, and gives fewer frames.
        """
        second = self._settled(found) if self._changes(found) else None
        return second is not None and second.output_shapes != found.output_shapes

    def _changing_or_forced_state(self) -> FirstState | None:
        if isinstance(self._failure, UnclearState):
            return None
        shapes = {name: np.shape(value) for name, value in {**self._inputs, **self._given}.items()}
        forced = forced_sizes_of(self._model.session, {**shapes, **self._fixed})
        # Exporters give one name to axes of many sizes.
        for known in (self._named, self._fixed):
            sized = {
                name: [forced.get((name, axis), size) for axis, size in enumerate(shape)]
                for name, shape in known.items()
            }
            for size in sorted({1, *self._candidates}):
                found = self._try(self._zeros(sized, size))
                if found and (size in self._candidates or _changes_every_guess(found, sized)):
                    first = self._emptied(found, forced) or self._if_broadcast(found)
                    return None if first is None or self._starts_too_short(first) else first
        return None

    def _emptied(self, found: FirstState, forced: Collection[tuple[str, int]]) -> FirstState | None:
        """Return the state with each axis that changes its size empty, if the model takes that."""
        shapes: _Shapes = {name: list(found.values[name].shape) for name in self._fixed}
        for name, fixed in self._fixed.items():
            for axis in found.changing.get(name, ()):
                if fixed[axis] is None and (name, axis) not in forced:
                    shapes[name][axis] = 0
        return self._try(self._zeros(shapes, 0))

    def _if_broadcast(self, found: FirstState) -> FirstState | None:
        """Return the state if its first size stands for any, as 1 does, and then stays."""
        guessed = [name for name in found.changing if name in self._fixed]
        sizes = {found.values[n].shape[axis] for n in guessed for axis in found.changing[n]}
        return found if sizes <= {1} and self._settled(found) else None


def _changes_every_guess(found: FirstState, shapes: _Shapes) -> bool:
    return all(
        size is not None or axis in found.changing.get(name, ())
        for name, shape in shapes.items()
        for axis, size in enumerate(shape)
    )


def sizes_of_free_axes(model: StreamModel, feeds: Mapping[str, Any]) -> dict[str | None, set[int]]:
    """Return the sizes that the feeds give to each name of an axis; None stands for no name."""
    sizes = defaultdict(set)
    for name, value in feeds.items():
        for dim, size in zip(model.ports[name].shape, np.shape(value), strict=False):
            if not isinstance(dim, int):
                sizes[dim].add(size)
    return dict(sizes)


def size_by_name(dim: int | str | None, seen: Mapping[str | None, set[int]]) -> int | None:
    """Return a declared axis's size, or None: "2*batch" is 6 if every "batch" seen is 3."""
    if isinstance(dim, int):
        return dim
    if not dim:
        return None
    for times, name in (multiple_in(dim) or (1, dim), (1, dim)):
        if len(seen.get(name, ())) == 1:
            return times * min(seen[name])
    return None

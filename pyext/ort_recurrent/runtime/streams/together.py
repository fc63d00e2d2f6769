"""Chooses how a pool runs its callers at once: by ports, by the model's batch, or by stages."""

from collections.abc import Collection, Iterator
from typing import Protocol

from ort_recurrent._core import BoundRun
from ort_recurrent.base import pool_costs
from ort_recurrent.base.messages import log_slow
from ort_recurrent.runtime.streams.batch_trial import check_batch
from ort_recurrent.runtime.streams.bound import bind
from ort_recurrent.runtime.streams.model import Arrays, StreamModel, overrides
from ort_recurrent.runtime.streams.own_batch import OwnBatch
from ort_recurrent.runtime.streams.repeated import RepeatedSteps, Rows
from ort_recurrent.runtime.streams.source import (
    StaysSlow,
    batch_axes_of,
    draws,
    may_be_replaced,
    work_of,
)


class Together(Protocol):
    """A way to step many callers in one run."""

    def try_run(self, rows: Rows, states: Arrays, count: int) -> Arrays | None:
        """Return every output with a row for each caller, or None if the run fails."""

    def bind_rows(self, varying: Arrays, shared: Arrays, outputs: Arrays) -> BoundRun:
        """Return a run on these buffers, which the caller must keep alive."""


class _Derived:
    """A second session, whose model has a first axis for the callers."""

    def __init__(self, model: StreamModel) -> None:
        self._model = model

    def try_run(self, rows: Rows, states: Arrays, count: int) -> Arrays | None:
        return self._model.try_run(rows.arrays | states)

    def bind_rows(self, varying: Arrays, shared: Arrays, outputs: Arrays) -> BoundRun:
        return bind(self._model.session, varying | shared, outputs)


class Ways:
    """The ways to step one model's callers together, each worked out when first wanted."""

    def __init__(self, model: StreamModel, repeated: RepeatedSteps) -> None:
        self._model, self._repeated = model, repeated
        # Each is the way, or why there is none.
        self._known: dict[tuple[object, ...], Together | str] = {}
        self._trusted: set[OwnBatch] = set()
        self._logged: set[str] = set()

    def for_step(self, varying: Collection[str], row: Arrays) -> Iterator[Together]:
        """Yield the ways that suit a step, the best first. ``row`` is one caller's, with state."""
        names = tuple(sorted(varying))
        scalars = tuple(sorted(name for name, value in row.items() if not value.ndim))
        reasons = []
        for kind in "ports", "batch", "stages":
            if kind == "batch" and (reason := self._why_only_by_ports(row)):
                reasons.append(reason)
                break
            key = kind, names, () if kind == "ports" else scalars
            if key not in self._known:
                self._known[key] = self._find(kind, names, scalars)
            way = self._known[key]
            if isinstance(way, OwnBatch) and way not in self._trusted and way.fits(row):
                way = self._known[key] = self._tried(way, names, row)
            if isinstance(way, str):
                reasons.append(way)
            elif not isinstance(way, OwnBatch) or way.fits(row):
                yield way
                if kind == "ports":
                    return
        why = "; ".join(dict.fromkeys(reasons))
        if why and why not in self._logged:
            self._logged.add(why)
            log_slow("the callers", why)

    def most_callers_alone(self, way: Together) -> int:
        """Return up to how many callers are faster one at a time than in an unbound run."""
        session = self._model.session
        if any(known is way and key[0] == "ports" for key, known in self._known.items()):
            return 1
        if isinstance(way, _Derived) and draws(session):
            return 0  # the two sessions would repeat each other's draws
        work = work_of(session)
        is_light = (
            work
            and work.nodes < pool_costs.FEW_NODES
            and work.weight_bytes < pool_costs.FEW_WEIGHTS
        )
        return pool_costs.FEW_CALLERS if is_light else pool_costs.FEW_HEAVY_CALLERS

    def give_up(self, way: Together) -> None:
        """Stop trying a way that failed on a step which then succeeded."""
        for key, known in self._known.items():
            if known is way and key[0] != "ports":  # which fails only for some inputs
                self._known[key] = "a run of them all failed"

    def _why_only_by_ports(self, row: Arrays) -> str | None:
        if overrides(self._model.session, "run"):
            return "no other way would let it see them"
        if not all(value.size and value.dtype.kind in "biuf" for value in row.values()):
            return "an input is empty, or does not hold numbers"
        if not self._model.optional.isdisjoint(row):
            return "an input overrides a weight"
        size = sum(value.nbytes for value in row.values())
        if size <= pool_costs.BYTES_FOR_A_RUN or (work := work_of(self._model.session)) is None:
            return None
        saved = (
            work.nodes * pool_costs.BYTES_FOR_A_NODE
            + work.weight_bytes // pool_costs.WEIGHTS_FOR_A_BYTE
        )
        if size > pool_costs.BYTES_FOR_A_RUN + saved:
            return "copying a caller's tensors would cost more than sharing a run saves"
        return None

    def _tried(self, batch: OwnBatch, varying: tuple[str, ...], row: Arrays) -> Together | str:
        if may_be_replaced(self._model.session):
            try:
                check_batch(self._model, batch, varying, row)
            except StaysSlow as reason:
                return str(reason)
        self._trusted.add(batch)
        return batch

    def _find(
        self, kind: str, varying: tuple[str, ...], scalars: tuple[str, ...]
    ) -> Together | str:
        try:
            if kind == "batch":
                return OwnBatch(self._model, *batch_axes_of(self._model.session, varying, scalars))
            staged = scalars if kind == "stages" else None
            return _Derived(self._repeated.derive(varying, {}, staged))
        except StaysSlow as reason:
            return str(reason)

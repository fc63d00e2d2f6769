"""Measures each node's time with ORT's profiler, which overstates the time of tiny nodes."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ort_recurrent.base.signatures import GATE_COUNT, INPUTS, PROGRAM_OPS, REPLACED_OPS
from ort_recurrent.runtime.streams.model import Arrays

_RECURRENT = (*REPLACED_OPS, "DynamicQuantizeLSTM", "Loop", "Scan")
_OURS = {*INPUTS, *PROGRAM_OPS} - set(GATE_COUNT)
_RUNS = 4  # the first only warms up
_NODE_EVENT = "_kernel_time"


@dataclass(frozen=True)
class NodeTime:
    node: str
    op: str
    microseconds: int


def profile(
    make_session: Callable[[ort.SessionOptions], ort.InferenceSession],
    options: ort.SessionOptions,
    feeds: Arrays,
) -> list[NodeTime]:
    """Return each run of each node. A loop counts as one node, and an If as those inside it."""
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling = True
        options.profile_file_prefix = str(Path(folder, "profile"))
        session = make_session(options)
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    counted_until = min(e["ts"] + e["dur"] for e in events if e["name"] == "model_run")
    times = []
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        if not event["name"].endswith(_NODE_EVENT) or event["ts"] < counted_until:
            continue
        op = event["args"]["op_name"]
        if op in ("Loop", "Scan"):
            counted_until = event["ts"] + event["dur"]
        if op != "If":
            times.append(NodeTime(event["name"].removesuffix(_NODE_EVENT), op, event["dur"]))
    return times


def _total(times: list[NodeTime]) -> int:
    return sum(each.microseconds for each in times)


def recurrent_share(times: list[NodeTime], cell_nodes: Collection[str]) -> float:
    recurrent = [each for each in times if each.op in _RECURRENT or each.node in cell_nodes]
    return _total(recurrent) / max(_total(times), 1)


def shares(times: list[NodeTime]) -> list[dict[str, Any]]:
    """Return the share of each of our nodes, and of each of ORT's ops, largest first."""
    sums: Counter[tuple[str, str | None]] = Counter()
    for each in times:
        sums[each.op, each.node if each.op in _OURS else None] += each.microseconds
    total = max(sums.total(), 1)
    return [{"op": op, "node": node, "share": t / total} for (op, node), t in sums.most_common()]

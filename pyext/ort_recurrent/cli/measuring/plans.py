"""Runs a model with tracing on, to get its plans and the time that each task takes."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort

from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays

# See csrc/ort/iterator_op.cc.
_TRACE_FILE, _TRACE_PASSES = "ort_recurrent.trace_file", "ort_recurrent.trace_passes"
_TRACE_EXACT = "ort_recurrent.trace_exact"


class Task(NamedTuple):
    kind: str
    instruction: int  # or -1, for a task that serves a port
    estimated_cycles: int
    runs: int
    nanoseconds: int


@dataclass(frozen=True)
class Plan:
    node: str
    inner_loop: str  # the registers of the Loop instructions around it, if any
    request: str  # the sizes that it was made for
    threads: int
    passes: dict[str, str]  # its text after each pass that was recorded
    tasks: list[Task]
    calls: int = 1  # of the model, over which the tasks' runs and times were summed

    @property
    def title(self) -> str:
        inner = f", inner loop {self.inner_loop}" if self.inner_loop else ""
        return f"Plan of {self.node!r}{inner}, for {self.request}, on {self.threads} thread(s)"

    @property
    def text(self) -> str:
        """The text of the finished plan."""
        return list(self.passes.values())[-1]


def trace_plans(
    model: onnx.ModelProto,
    feeds: Arrays,
    *,
    threads: int = 1,
    calls: int = 2,
    every_pass: bool = False,
) -> list[Plan]:
    """Run a rewritten model ``calls`` times, and return the plans that its nodes settle on."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        trace.touch()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry(_TRACE_FILE, str(trace))
        options.add_session_config_entry(_TRACE_EXACT, "1")
        if every_pass:
            options.add_session_config_entry(_TRACE_PASSES, "1")
        session = UnchangedSession(model, options)
        try:
            for _ in range(calls):
                session.run(None, feeds)
        finally:
            del session  # a node writes its trace when it is destroyed
        plans = read_trace(trace)
    variants = defaultdict(list)
    for plan in sorted(plans, key=lambda plan: (plan.node, plan.inner_loop)):
        variants[plan.node, plan.inner_loop, plan.request].append(plan)
    return [plan for each in variants.values() for plan in _settled(each, threads, calls)]


def _settled(variants: Sequence[Plan], threads: int, calls: int) -> list[Plan]:
    """Of a node's plans for one request, return those for the session's threads, with their calls.

    A node first plans for all cores, and learns the session's threads only by sharing work. So a
    small plan is never replaced. Several may remain, as when the first step has its own branch.
    """
    counts = {plan.threads for plan in variants}
    threads = threads or max(counts)
    settled = max((count for count in counts if count <= threads), default=min(counts))
    kept = [plan for plan in variants if plan.threads == settled]
    served = max(round(calls * _cycles_run(kept) / _cycles_run(variants)), 1)
    return [replace(plan, threads=min(settled, threads), calls=served) for plan in kept]


def _cycles_run(plans: Sequence[Plan]) -> int:
    return max(sum(task.estimated_cycles * task.runs for plan in plans for task in plan.tasks), 1)


def read_trace(path: Path) -> list[Plan]:
    """Return the plans in a trace file."""
    return [_plan_from(json.loads(line)) for line in path.read_bytes().splitlines()]


def _plan_from(record: Mapping[str, Any]) -> Plan:
    return Plan(
        bytes.fromhex(record["node"]).decode(errors="backslashreplace"),
        record["inner_loop"],
        record["request"],
        record["threads"],
        dict(record["snapshots"]),
        [Task(*task) for task in record["tasks"]],
    )


def task_times(
    plans: Sequence[Plan], origins: Mapping[str, Sequence[Sequence[str]]]
) -> list[dict[str, Any]]:
    """Return what each task costs in one call, the slowest first. An inner loop is one task.

    ``origins`` has, for each instruction of each program, the nodes that it was compiled from.
    """
    rows: list[dict[str, Any]] = []
    for plan in plans:
        for number, task in enumerate(() if plan.inner_loop else plan.tasks):
            is_traced = task.instruction >= 0 and plan.node in origins
            rows.append(
                {
                    "program": plan.node,
                    "plan": plan.request,
                    "task": f"t{number}",
                    "kind": task.kind,
                    "nodes": list(origins[plan.node][task.instruction]) if is_traced else [],
                    "runs": task.runs / plan.calls,
                    "estimated_cycles": task.estimated_cycles * task.runs / plan.calls,
                    "microseconds": task.nanoseconds / plan.calls / 1e3,
                }
            )
    total = sum(row["microseconds"] for row in rows) or 1
    rows.sort(key=lambda row: -row["microseconds"])
    return [row | {"share": row["microseconds"] / total} for row in rows]

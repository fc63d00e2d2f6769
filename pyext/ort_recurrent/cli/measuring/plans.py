"""The plans that a model's programs run by, and the time that each of their tasks takes."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime as ort

from ort_recurrent.runtime.sessions.session import UnchangedSession
from ort_recurrent.runtime.streams.model import Arrays

# See csrc/ort/iterator_op.cc.
_TRACE_FILE, _TRACE_PASSES = "ort_recurrent.trace_file", "ort_recurrent.trace_passes"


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
    """Run a rewritten model ``calls`` times, and return the plans that its nodes made.

    A node learns the number of threads in its first call, and the plans that it then drops are
    left out.
    """
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        trace.touch()
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry(_TRACE_FILE, str(trace))
        if every_pass:
            options.add_session_config_entry(_TRACE_PASSES, "1")
        session = UnchangedSession(model, options)
        try:
            for _ in range(calls):
                session.run(None, feeds)
        finally:
            del session  # a node writes its trace when it is destroyed
        plans = [_plan_from(json.loads(line)) for line in trace.read_bytes().splitlines()]
    latest = {(plan.node, plan.inner_loop, plan.request): plan for plan in plans}
    return sorted(latest.values(), key=lambda plan: (plan.node, plan.inner_loop))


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
    plans: Sequence[Plan], calls: int, origins: Mapping[str, Sequence[Sequence[str]]]
) -> list[dict[str, Any]]:
    """Return what each task costs in one call, the dearest first. An inner loop is one task.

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
                    "runs": task.runs / calls,
                    "estimated_cycles": task.estimated_cycles * task.runs / calls,
                    "microseconds": task.nanoseconds / calls / 1e3,
                }
            )
    total = sum(row["microseconds"] for row in rows) or 1
    rows.sort(key=lambda row: -row["microseconds"])
    return [row | {"share": row["microseconds"] / total} for row in rows]

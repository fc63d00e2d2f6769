"""What the graph pass did with a model's nodes, in the words of `inspect` and `status`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ort_recurrent.compiler.pipeline import Outcome

COMPILED, LEFT = "compiled from", "left to ONNX Runtime"


def _counts_text(ops: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in Counter(ops).most_common())


def compiled_rows(outcome: Outcome) -> list[list[str]]:
    """Return each program's name, with the ops that it was compiled from."""
    return [[each.node, _counts_text(each.ops)] for each in outcome.compiled]


def left_rows(outcome: Outcome) -> list[list[str]]:
    """Return the ops that are left to ORT for each reason, with that reason."""
    by_reason: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for each in outcome.left:
        by_reason[each.reason][each.op] += 1
    return [[_counts_text(ops), reason] for reason, ops in by_reason.items()]


def account_of(outcome: Outcome) -> tuple[str, ...]:
    """Return a line for each row that `inspect` prints."""
    return (
        *map(str, outcome.decisions),
        *(f"program {name!r} is {COMPILED} {ops}" for name, ops in compiled_rows(outcome)),
        *(f"{ops} {LEFT}: {reason}" for ops, reason in left_rows(outcome)),
    )

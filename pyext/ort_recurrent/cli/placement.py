"""Reports which of a model's other nodes were compiled, and which ORT still runs."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from ort_recurrent.cli.terminal import print_table, say
from ort_recurrent.compiler.pipeline import Outcome


def placement_report(outcome: Outcome) -> dict[str, Any]:
    return {
        "compiled": [dataclasses.asdict(each) for each in outcome.compiled],
        "left_to_ort": [dataclasses.asdict(each) for each in outcome.left],
    }


def _counts_text(ops: Mapping[str, int]) -> str:
    return ", ".join(f"{count} {op}" for op, count in Counter(ops).most_common())


def print_placement(outcome: Outcome) -> None:
    if outcome.model is None:
        return
    if outcome.compiled:
        say("")
        rows = [[each.node, _counts_text(each.ops)] for each in outcome.compiled]
        print_table(["program", "compiled from"], rows)
    say("")
    if not outcome.left:
        say("No node is left to ONNX Runtime.")
        return
    by_reason: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for each in outcome.left:
        by_reason[each.reason][each.op] += 1
    rows = [[_counts_text(ops), reason] for reason, ops in by_reason.items()]
    print_table(["left to ONNX Runtime", "why"], rows)

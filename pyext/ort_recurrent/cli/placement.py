"""Reports which of a model's other nodes were compiled, and which ORT still runs."""

import dataclasses
from typing import Any

from ort_recurrent.cli.terminal import print_table, say
from ort_recurrent.compiler.pipeline import Outcome
from ort_recurrent.runtime.cache.account import COMPILED, LEFT, compiled_rows, left_rows


def placement_report(outcome: Outcome) -> dict[str, Any]:
    return {
        "compiled": [dataclasses.asdict(each) for each in outcome.compiled],
        "left_to_ort": [dataclasses.asdict(each) for each in outcome.left],
    }


def print_placement(outcome: Outcome) -> None:
    if outcome.model is None:
        return
    if outcome.compiled:
        say("")
        print_table(["program", COMPILED], compiled_rows(outcome))
    say("")
    if not outcome.left:
        say("No node is left to ONNX Runtime.")
        return
    print_table([LEFT, "why"], left_rows(outcome))

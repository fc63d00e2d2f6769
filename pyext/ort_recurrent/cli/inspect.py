"""Show what each recurrent node and loop becomes, what is compiled, and what stays and why."""

import argparse
import dataclasses

import onnx

from ort_recurrent.base.timing_metadata import ModelTiming
from ort_recurrent.cli.exposed_state import timing_in
from ort_recurrent.cli.placement import placement_report, print_placement
from ort_recurrent.cli.terminal import print_decisions, print_json, print_table, say, working
from ort_recurrent.editing.normalize import normalize
from ort_recurrent.graph.model_files import load_model
from ort_recurrent.graph.nodes import all_nodes, label
from ort_recurrent.program.decoding import decode, is_program
from ort_recurrent.program.printer import program_text
from ort_recurrent.transforms.rewriter import run_passes


def _programs_in(proto: onnx.ModelProto) -> list[dict[str, str]]:
    return [
        {"node": label(node), "text": program_text(decode(node))}
        for node in all_nodes(normalize(proto).graph)
        if is_program(node)
    ]


def _print_timing(timing: ModelTiming) -> None:
    say("")
    say(f"It streams in chunks of any multiple of {timing.stride} frames.")
    rows = [[name, str(output.delay)] for name, output in timing.outputs.items()]
    print_table(["output", "delay in its frames"], rows)
    if timing.flush:
        say(f"A flush ends a sequence, and returns the rest of {', '.join(timing.flush.outputs)}.")


def run(arguments: argparse.Namespace) -> None:
    with working("Reading the model"):
        original = load_model(arguments.model)
        timing = timing_in(original)
        outcome = run_passes(original)
        programs = _programs_in(outcome.model or original) if arguments.program else []
    if arguments.json:
        report = {
            "model": str(arguments.model),
            "nodes": [dataclasses.asdict(each) for each in outcome.decisions],
            **placement_report(outcome),
            "timing": timing and dataclasses.asdict(timing),
        }
        print_json(report | {"programs": programs} if arguments.program else report)
        return
    print_decisions(outcome.decisions)
    print_placement(outcome)
    if timing:
        _print_timing(timing)
    if arguments.program and not programs:
        say("The model has no program.")
    for program in programs:
        say("")
        say(f"Program {program['node']!r}:")
        for line in program["text"].split("\n"):
            say(f"  {line}")

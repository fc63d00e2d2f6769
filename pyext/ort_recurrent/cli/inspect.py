"""Show what each recurrent node and loop becomes, what is compiled, and what stays and why."""

import argparse
import dataclasses

import onnx

from ort_recurrent.base.timing_metadata import ModelTiming
from ort_recurrent.cli.checking.exposed_state import timing_in
from ort_recurrent.cli.checking.trial import first_inputs
from ort_recurrent.cli.measuring.plans import Plan, trace_plans
from ort_recurrent.cli.placement import placement_report, print_placement
from ort_recurrent.cli.terminal import print_decisions, print_json, print_table, say, working
from ort_recurrent.compiler.editing.normalize import normalize
from ort_recurrent.compiler.graph.model_files import load_model
from ort_recurrent.compiler.graph.nodes import all_nodes, label
from ort_recurrent.compiler.pipeline import compile_model
from ort_recurrent.compiler.program.decoding import decode, is_program
from ort_recurrent.compiler.program.printer import program_text
from ort_recurrent.runtime.sessions.session import UnchangedSession


def programs_in(proto: onnx.ModelProto) -> list[dict[str, str]]:
    """Return the label and the text of each program in a model."""
    return [
        {"node": label(node), "text": program_text(decode(node))}
        for node in all_nodes(normalize(proto).graph)
        if is_program(node)
    ]


def _plans_of(
    arguments: argparse.Namespace, original: onnx.ModelProto, rewritten: onnx.ModelProto
) -> list[Plan]:
    _, feeds = first_inputs(arguments, original, UnchangedSession(rewritten))
    return trace_plans(rewritten, feeds, threads=arguments.threads, every_pass=arguments.each_pass)


def _print_indented(title: str, text: str) -> None:
    say("")
    say(f"{title}:")
    for line in text.splitlines():
        say(f"  {line}")


def _print_plan(plan: Plan) -> None:
    """Print the finished plan, or the plan after each recorded pass that changed it."""
    previous = None
    for name, text in plan.passes.items():
        if text != previous:
            after = f", after {name}" if len(plan.passes) > 1 else ""
            _print_indented(plan.title + after, text)
        previous = text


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
        outcome = compile_model(original)
        programs = programs_in(outcome.model or original) if arguments.program else []
        wants_plans = arguments.plan or arguments.each_pass
        plans = _plans_of(arguments, original, outcome.model or original) if wants_plans else []
    if arguments.json:
        report: dict[str, object] = {
            "model": str(arguments.model),
            "nodes": [dataclasses.asdict(each) for each in outcome.decisions],
            **placement_report(outcome),
            "timing": timing and dataclasses.asdict(timing),
        }
        if arguments.program:
            report["programs"] = programs
        if wants_plans:
            fields = ("node", "inner_loop", "request", "threads", "text", "passes")
            report["plans"] = [{name: getattr(plan, name) for name in fields} for plan in plans]
        print_json(report)
        return
    print_decisions(outcome.decisions)
    print_placement(outcome)
    if timing:
        _print_timing(timing)
    if arguments.program and not programs:
        say("The model has no program.")
    for program in programs:
        _print_indented(f"Program {program['node']!r}", program["text"])
    if wants_plans and not plans:
        say("The model runs no program, so it has no plan.")
    for plan in plans:
        _print_plan(plan)

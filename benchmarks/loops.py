"""Exported `Loop` and `Scan` models against stock ORT, whether or not the graph pass takes them."""

import numpy as np
import onnx

import generated
import ort_recurrent
import runtimes
from report import Figures, Table, headline, micros, section, summary
from settings import Settings

WIDTHS = (64, 256, 1024)
ONE_NODE = ("float16_overflow_before_op", "gated_delta_scan")
HARD_EXPORTS = ("torch_script_loop_early_exit", "keras3_convlstm2d")


def has_loop(model: onnx.ModelProto) -> bool:
    return any(node.op_type in ("Loop", "Scan") for node in model.graph.node)


def measure(
    title: str, cases: dict[str, generated.Case], effort: float, answers: dict[str, runtimes.Call]
) -> tuple[Table, list[float]]:
    table = Table(title, "model", "ORT", "ours", "speed-up", "a loop stays")
    ratios = []
    for name, (model, feeds) in cases.items():
        calls = {
            "ORT": runtimes.stock(model, feeds, 1),
            "ours": runtimes.rewritten(model, feeds, 1),
        }
        reference = answers.get(name, calls["ORT"])
        runtimes.check_agreement({"the reference": reference, "ours": calls["ours"]}, 2e-3)
        times = runtimes.medians(calls, 1, 0.1 * effort)
        ratios.append(runtimes.over_stock(times))
        stays = "yes" if has_loop(ort_recurrent.rewrite(model)) else ""
        table.add(name, *map(micros, times.values()), f"{ratios[-1]:.2f}", stays)
    return table, ratios


def hard_cases(settings: Settings) -> dict[str, generated.Case]:
    """Return the decoders, and the loops that are quantised or in float16."""
    folders = [f for f in settings.folders("open/loops/*") if f.name not in ONE_NODE]
    folders += [f for f in settings.folders("cases/exports/*") if f.name in HARD_EXPORTS]
    return {folder.name: runtimes.load_case(folder) for folder in folders}


def recorded_answers(settings: Settings) -> dict[str, runtimes.Call]:
    """Without VNNI, stock's 8-bit products saturate. So these cases are held to their own files."""
    answers = {}
    for folder in settings.folders("open/loops/*"):
        arrays, outputs = (
            np.load(folder / "outputs.npz"),
            onnx.load(folder / "model.onnx").graph.output,
        )
        answers[folder.name] = [arrays[output.name] for output in outputs].copy
    return answers


def run(settings: Settings) -> Figures:
    cases = {f.name: runtimes.load_case(f) for f in settings.folders("cases/exports/*")}
    cases = {name: case for name, case in cases.items() if has_loop(case[0])}
    groups = {"Small exports": cases, "Decoders and other hard loops": hard_cases(settings)}
    tables, ratios, answers = [], {}, recorded_answers(settings)
    for title, group in groups.items():
        if group:
            table, ratios[title] = measure(
                f"{title}, in µs on one thread", group, settings.effort, answers
            )
            table.note(f"Over stock: {summary(ratios[title])}.")
            tables.append(table)
    if not cases:
        return {}
    wide = {f"GRU Scan, H={width}": generated.gru_scan(width) for width in WIDTHS}
    widths, _ = measure("One loop of 50 steps, as it widens", wide, settings.effort, {})
    return {
        "loops": section("loops", [*tables, widths]),
        "headline-loops": headline(ratios["Small exports"]),
    }

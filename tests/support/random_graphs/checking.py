"""Checks one random graph against stock ORT."""

import itertools
import warnings
from dataclasses import dataclass
from unittest import mock

from helpers import enabled
from node_cases import ORT_ERRORS
from ort_recurrent.base.messages import InternalErrorWarning
from ort_recurrent.compiler.graph.model_files import nodes_in
from random_graphs.dice import Dice
from random_graphs.families import FAMILIES
from random_graphs.oracle import answers, difference, saved_by_ort, with_sizes_forgotten
from random_graphs.transforms import RUNNERS, transformed

OUTCOMES = {
    "compiled": "right, with our ops and no Loop, Scan or If left",
    "in part": "right, with our ops and some Loop, Scan or If",
    "declined": "right, but with none of our ops",
    "refused": "make_streamable raised a ValueError",
    "no oracle": "stock fails, or disagrees with itself, on every input",
    "failed": "a wrong answer, an error or a crash",
}


@dataclass
class Result:
    family: str
    seed: int
    outcome: str
    transform: str = ""
    is_saved: bool = False
    detail: str = ""


def draw(family, seed):
    """Return the case, and whether ORT is to save its model first."""
    dice = Dice(seed)
    is_saved = dice.chance(0.3)
    # The names in a graph must not depend on which graphs came before it.
    with mock.patch("graphs._serial", itertools.count()):
        return FAMILIES[family](dice), is_saved


def check(family, seed):
    case, is_saved = draw(family, seed)
    outcome, detail = judge(case, is_saved)
    return Result(family, seed, outcome, case.transform, is_saved, detail)


def judge(case, is_saved=False):
    """Return one of `OUTCOMES`, and the details."""
    try:
        models = [case.model, saved_by_ort(case.model)] if is_saved else [case.model]
        agreed = answers(case, models)
    except ORT_ERRORS as error:
        return "no oracle", str(error)
    if not agreed:
        return "no oracle", ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", InternalErrorWarning)
            return _compare(case, models[-1], agreed)
    except Exception as error:  # any error where stock has an answer is a finding
        return "failed", f"{type(error).__name__}: {error}"


def _compare(case, model, agreed):
    try:
        ours = transformed(case, model)
    except ValueError as error:
        if case.transform != "make_streamable":
            raise
        return "refused", str(error)
    session = enabled(ours)
    for clip, expected in agreed:
        actual, expected = RUNNERS[case.transform](case, session, clip, expected)
        if any(node.op_type == "Loop" for node in nodes_in(model)):
            actual = list(map(with_sizes_forgotten, actual, expected))
        found = difference(actual, expected, case.tolerance)
        if found:
            shapes = {name: list(value.shape) for name, value in clip[0].items()}
            return "failed", f"{found}, with {shapes}"
    nodes = list(nodes_in(ours))
    if not any(node.domain == "ort_recurrent" for node in nodes):
        return "declined", ""
    has_control = any(node.op_type in ("Loop", "Scan", "If") for node in nodes)
    return "in part" if has_control else "compiled", ""

"""Compiled loops that must cost little more than a near neighbour, each against its bound."""

from functools import partial

import onnx

import generated
import ort_recurrent
import runtimes
from generated import Case, node, normal, scan
from report import Figures, Table, micros, section
from runtimes import Call
from settings import Settings

Pair = tuple[float, float]  # the seconds of the case, and of what it is compared with


def compiled(case: Case) -> Call:
    """Return our call, once it is known to run no Scan and to give stock ORT's answers."""
    model, feeds = case
    if any(each.op_type == "Scan" for each in ort_recurrent.rewrite(model).graph.node):
        raise AssertionError(f"the loop was not compiled: {ort_recurrent.explain(model)}")
    calls = {"ORT": runtimes.stock(model, feeds, 1), "ours": runtimes.rewritten(model, feeds, 1)}
    runtimes.check_agreement(calls, 1e-4)
    return calls["ours"]


def in_turns(case: Call, neighbour: Call, seconds: float) -> Pair:
    times = runtimes.medians({"case": case, "neighbour": neighbour}, 1, seconds, rounds=9)
    return times["case"], times["neighbour"]


def transposed_operand(width: int, seconds: float) -> Pair:
    state, rows = normal(width, width), {"x": normal(100, 1, width)}
    plain = [node("Sub", "x state", "next")]
    turned = [node("Transpose", "state", "turned", perm=[1, 0]), node("Sub", "x turned", "next")]
    return in_turns(
        compiled(scan(turned, state, rows)), compiled(scan(plain, state, rows)), seconds
    )


def product_after_state(seconds: float) -> Pair:
    def loop(*body: onnx.NodeProto) -> Call:
        constants = {"decay": normal(256, scale=0.3), "matrix": normal(256, 256, scale=1 / 16)}
        nodes = [node("Mul", "state decay", "kept"), *body]
        return compiled(scan(nodes, normal(1, 256), {"x": normal(200, 1, 256)}, constants))

    before = loop(
        node("MatMul", "x matrix", "mixed"),
        node("Add", "kept mixed", "next"),
        node("Identity", "next", "y"),
    )
    after = loop(node("Add", "kept x", "next"), node("MatMul", "next matrix", "y"))
    return in_turns(after, before, seconds)


def lengths_in_turn(seconds: float) -> Pair:
    body = [
        node("MatMul", "x input_weights", "candidate"),
        node("MatMul", "state state_weights", "recalled"),
        node("Add", "candidate recalled", "sum"),
        node("LayerNormalization", "sum scale", "normalised"),
        node("Sigmoid", "normalised", "gate"),
        node("Sub", "candidate state", "change"),
        node("Mul", "gate change", "gated"),
        node("Add", "state gated", "next"),
        node("Tanh", "next", "y"),
    ]
    first, second = normal(2, 32, 32, scale=0.15)
    constants = {"input_weights": first, "state_weights": second, "scale": normal(32)}
    model, feeds = scan(body, normal(1, 32), {"x": normal(60, 1, 32)}, constants)
    compiled((model, feeds))
    session = runtimes.our_session(model, 1)
    calls = {
        str(length): runtimes.calling(session, feeds | {"all_x": feeds["all_x"][:length]})
        for length in range(1, 61)
    }

    def all_in_turn() -> None:
        for call in calls.values():
            call()

    times = runtimes.medians(calls | {"in turn": all_in_turn}, 1, seconds / 20, rounds=9)
    return times.pop("in turn"), sum(times.values())


def matrix_state(heads: int, width: int, seconds: float) -> Pair:
    case = generated.gated_delta(heads, width)
    return in_turns(compiled(case), runtimes.stock(*case, 1), seconds)


# The case, what it is compared with, how to time both, and the most that their ratio may be.
CLIFFS = [
    ("a transposed operand, 64 by 64", "a plain one", partial(transposed_operand, 64), 3),
    ("a transposed operand, 256 by 256", "a plain one", partial(transposed_operand, 256), 3),
    ("a product after the state", "one before it", product_after_state, 1.15),
    ("sixty lengths in turn", "one at a time", lengths_in_turn, 1.1),
    ("gated delta rule, 8 heads of 64", "stock ORT", partial(matrix_state, 8, 64), 1 / 1.5),
    ("gated delta rule, 16 heads of 128", "stock ORT", partial(matrix_state, 16, 128), 1 / 1.5),
]


def run(settings: Settings) -> Figures:
    columns = "case", "µs", "compared with", "µs", "ratio of times", "bound", "met"
    table = Table("On one thread", *columns)
    for name, neighbour, measure, bound in CLIFFS:
        if settings.wants(name):
            own, other = measure(0.4 * settings.effort)
            verdict = f"{own / other:.2f}", f"{bound:.2f}", "yes" if own <= bound * other else "no"
            table.add(name, micros(own), neighbour, micros(other), *verdict)
    return {"cliffs": section("cliffs", [table])}

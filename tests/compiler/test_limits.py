"""Tiny models that ask for too much, each in a process with little memory and time."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from onnx import helper

import ort_recurrent
from graphs import Graph
from helpers import SANITIZED, declare, enabled, make_model, standard_model
from programs import floats, program, run_iterator

pytestmark = pytest.mark.skipif(SANITIZED, reason="AddressSanitizer cannot run under a memory cap")


def under_a_cap(attempt):
    resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    try:
        return str(attempt())
    except Exception as error:
        return str(error)


def expanded_to(size):
    instructions = ("Expand", [0], [-1, size]), ("Neg", [1]), ("ReduceSum", [2], [0, 0])
    return run_iterator([floats(1)], 1, last_outputs=[0, 3], **program(*instructions))


def more_scratch_than_there_is():
    return expanded_to(900_000_000)


def a_view_of_more_than_there_is():
    return expanded_to(1 << 36)


def empty_input_of(*shape):
    tensors = {"X": np.zeros(shape, np.float32), "W": floats(1, 50, 0), "R": floats(1, 50, 50)}
    model, feeds = standard_model("RNN", tensors)
    return enabled(model).run(None, feeds)


def too_many_steps():
    return empty_input_of(1 << 40, 1, 0)


def too_large_an_output():
    return empty_input_of(1 << 30, 1, 0)


def functions_that_double():
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]

    def call(level, x, y):
        return (
            helper.make_node(f"F{level}", [x], [y], domain="local")
            if level
            else helper.make_node("RNN", [x] * 3, [y])
        )

    functions = [
        helper.make_function(
            "local", f"F{n}", ["x"], ["z"], [call(n - 1, "x", "y"), call(n - 1, "y", "z")], opsets
        )
        for n in range(1, 41)
    ]
    return ort_recurrent.explain(
        make_model([call(40, "x", "z")], [declare("x")], [declare("z")], functions=functions)
    )


def nested_loops(depth=25):
    def step(level):
        return lambda b, i, h, t: (
            True,
            b.loop(step(level - 1), 2, [h, 0], 0, types=types)[0] if level else b.Sin(h),
            b.Add(t, 1),
        )

    g, types = Graph(), [np.float32, np.int64]
    return ort_recurrent.explain(
        g.model(g.loop(step(depth), 2, [g.input("h", g.random(2, 3)), 0], 0, types=types)[0])
    )


def huge_constant_weights():
    g = Graph()
    w = g.Expand(0.5, [1, 1 << 20, 1 << 20])
    return ort_recurrent.explain(g.model(g.RNN(g.input("x", g.random(1, 1, 1), [None] * 3), w, w)))


@pytest.mark.parametrize(
    ("attempt", "expected"),
    [
        (more_scratch_than_there_is, "could not allocate"),
        (a_view_of_more_than_there_is, "does not fit in memory"),
        (too_many_steps, "2147483647 steps and rows at most"),
        (too_large_an_output, "RNN node 'cell'"),
        (functions_that_double, "inline to more than 200000 nodes"),
        (nested_loops, "becomes=None"),
        (huge_constant_weights, "becomes='RNNSequence'"),
    ],
)
def test_it_ends_quickly_and_says_why(attempt, expected):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert expected in pool.submit(under_a_cap, attempt).result()

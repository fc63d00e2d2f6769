"""Packed weights follow their sessions, and no lock outlives a fork. Each runs in a new process."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import ort_recurrent
from graphs import Graph, gru_step
from helpers import SANITIZED, resident_bytes, rewritten
from ort_recurrent import kernels

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or SANITIZED, reason="needs /proc, fork and the usual allocator"
)


def in_a_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def layer(seed):
    """Its two matrices take 128 KiB."""
    w, r = np.random.default_rng(seed).normal(size=(2, 1, 256, 64)).astype(np.float32)
    return kernels.LSTM(w, r)


def most_dropped_at_once():
    return [layer(seed) for seed in range(640)][::32]


def most_dropped_in_turn():
    return [each for seed in range(640) if (each := layer(seed)) and seed % 32 == 0]


def each_on_its_own_thread():
    layers = []
    for seed in range(20):
        thread = threading.Thread(target=lambda seed=seed: layers.append(layer(seed)))
        thread.start()
        thread.join()
    return layers


def mebibytes_held_by(load):
    def resident():
        ctypes.CDLL(None).malloc_trim(0)
        return resident_bytes() / 2**20

    x = np.ones((1, 2, 64), np.float32)
    layer(0)(x)
    before, layers = resident(), load()
    held = resident() - before
    seeds = range(20) if load is each_on_its_own_thread else range(0, 640, 32)
    for seed, kept in zip(seeds, layers, strict=True):
        np.testing.assert_array_equal(kept(x)[0], layer(seed)(x)[0])
        assert np.abs(kept(x)[0]).min() > 0
    return held


@pytest.mark.parametrize(
    "load", [most_dropped_at_once, most_dropped_in_turn, each_on_its_own_thread]
)
def test_twenty_small_layers_hold_little_memory(load):
    assert in_a_new_process(mebibytes_held_by, load) < 12


def children_that_hang(forks):
    g = Graph()
    x, h = g.input("x", g.random(1, 4), [1, 4]), g.input("h", g.random(1, 4), [1, 4])
    state = gru_step(g, g.Relu(x), h, 4, 4)
    model = g.model(g.Sigmoid(state), state)
    session, pairs = rewritten(model), {model.graph.output[1].name: "h"}
    busy, idle = (ort_recurrent.Stream(session, pairs) for _ in range(2))
    frame, is_over = {"x": g.feeds["x"]}, threading.Event()
    for _ in range(8):
        idle.step(frame)

    def keep_stepping():
        while not is_over.is_set():
            busy.step(frame)

    thread = threading.Thread(target=keep_stepping)
    thread.start()
    hung = 0
    while forks and not hung:
        forks -= 1
        if not (child := os.fork()):
            signal.alarm(10)
            idle.step(frame)
            os._exit(0)
        hung += os.waitpid(child, 0)[1] != 0
    is_over.set()
    thread.join()
    return hung


def test_a_child_steps_though_another_thread_did_during_the_fork():
    assert in_a_new_process(children_that_hang, 500) == 0

"""What the tests of the patch, the cache and `run` share."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import oracle
from helpers import declare, make_model, random_tensors, standard_model
from ort_recurrent.runtime.cache import entries as cache_entries
from ort_recurrent.runtime.cache import rewrites
from ort_recurrent.runtime.sessions.internals import kept_on


class Lstm:
    """A model whose matrices are large enough to be held apart, and its right answers."""

    def __init__(self, seed=0, size=32):
        self.tensors = random_tensors(np.random.default_rng(seed), "LSTM", 3, 2, size, size)
        self.tensors["X"] = np.ones_like(self.tensors["X"])
        self.model, feeds = standard_model("LSTM", self.tensors, hidden_size=size)
        self.feeds = feeds

    @property
    def expected(self):
        return oracle.run("LSTM", self.tensors, {})

    def save(self, path, is_external=False):
        path.parent.mkdir(exist_ok=True)
        model = onnx.load_from_string(self.model.SerializeToString())
        onnx.save(model, path, save_as_external_data=is_external, location="data", size_threshold=0)
        return path


def negation():
    return make_model([onnx.helper.make_node("Neg", ["x"], ["y"])], [declare("x")], [declare("y")])


def is_rewritten(session):
    """Ask the model that the session runs."""
    running = kept_on(session).running
    return running is not None and running.model.read().has_own_ops()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_RECURRENT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache_entries, "_in_memory", {})
    return tmp_path / "cache"


@pytest.fixture
def passes(monkeypatch):
    """Return a list that grows each time the graph pass runs for a session."""
    runs, real = [], rewrites.run_pass
    monkeypatch.setattr(rewrites, "run_pass", lambda *given: runs.append(1) or real(*given))
    return runs


def python(code, *arguments, before=(), **environment):
    command = [*before, sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def output_of(result):
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()

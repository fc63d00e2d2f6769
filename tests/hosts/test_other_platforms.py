"""Our libraries inside ORT on another platform. `.ci/foreign` builds them, and runs this."""

import os
import sys
from pathlib import Path

import pytest

import oracle
from helpers import assert_close, random_case, standard_model, stock
from native_hosts import host
from session_models import FEEDS, gru_step, save
from stored_models import STORED, check_stored

COMMAND = os.environ.get("FOREIGN_HOST", "").split()
LIBRARY = Path(os.environ.get("FOREIGN_LIBRARY", ""))

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not COMMAND, reason="`.ci/foreign` runs it")]


def outputs_of(model, feeds, *options):
    done = host(model, feeds, f"library={LIBRARY}", *options, command=COMMAND)
    assert done.outputs, done.log
    return list(done.outputs.values())


# Each start takes seconds under emulation.
@pytest.mark.parametrize("path", STORED[::6], ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_model(path):
    check_stored(path, lambda feeds: outputs_of(path, feeds, "threads=2"))


@pytest.mark.parametrize("seed", range(6))
def test_a_standard_node(seed, tmp_path):
    op, tensors, attributes = random_case(seed)
    model, feeds = standard_model(op, tensors, **attributes)
    actual = outputs_of(save(model, tmp_path / "model.onnx"), feeds)
    assert_close(actual, oracle.run(op, tensors, attributes))


def test_an_error_in_a_kernel_reaches_the_host(tmp_path):
    model = gru_step()
    model.graph.input[1].type.tensor_type.ClearField("shape")
    feeds = FEEDS | {"h": FEEDS["h"][..., :5]}
    done = host(save(model, tmp_path / "model.onnx"), feeds, f"library={LIBRARY}", command=COMMAND)
    assert "ort_recurrent: GRU node" in done.log


@pytest.mark.skipif(LIBRARY.suffix != ".so", reason="only the op library is built for Windows")
@pytest.mark.parametrize("way", ["run", "option"])
def test_both_ways_in(way, tmp_path):
    model = save(gru_step(), tmp_path / "model.onnx")
    preloaded, rewriting = (
        LIBRARY.with_stem(f"{LIBRARY.stem}_{each}") for each in ("preload", "rewrite")
    )
    environment = {"ORT_RECURRENT_PYTHON": sys.executable, "ORT_RECURRENT_RUN_REPORT": "absent"}
    environment |= {"QEMU_SET_ENV": f"LD_PRELOAD={preloaded}"} if way == "run" else {}
    options = [f"library={rewriting}"] if way == "option" else []
    done = host(model, FEEDS, *options, command=COMMAND, environment=environment)
    assert ": rewritten" in done.log
    assert_close(list(done.outputs.values()), stock(model).run(None, FEEDS))

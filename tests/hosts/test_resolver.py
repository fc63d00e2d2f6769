"""How a native host finds a model: in the cache, from a child process, or not at all."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_recurrent
from c_streams import Runtime
from graphs import Graph
from helpers import assert_same
from native_hosts import ORT_LIBRARY, REPORT, both_ways, host, needs_hosts
from ort_recurrent.cli import main
from ort_recurrent.runtime.cache.folder import is_public
from session_models import FEEDS, gru_step, save
from starts import negation

pytestmark = [needs_hosts, pytest.mark.usefixtures("cache")]

NO_CHILD = {"ORT_RECURRENT_PYTHON": "off"}
HIT, MISS = "rewritten (from the cache)", "it is not in the cache"
NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


@pytest.fixture
def model(tmp_path):
    return save(gru_step(), tmp_path / "model.onnx")


def report(model, *settings, way="run", feeds=FEEDS, **more):
    """Return the host's log, having checked its answers."""
    ours = host(model, feeds, *settings, way=way, flags=REPORT, **more)
    assert_same(ours.outputs, host(model, feeds).outputs, 2e-5)
    return ours.log


def entry_with_model(cache):
    (graph,) = cache.glob("*.entry/*.onnx")
    return graph.parent


@both_ways
def test_a_model_is_found_by_its_content(model, way, tmp_path):
    assert MISS in report(model, way=way, environment=NO_CHILD)
    report(model, way=way)
    copy = shutil.copy(model, tmp_path / "copy.onnx")
    for settings in [], ["bytes"]:
        assert HIT in report(copy, *settings, way=way, environment=NO_CHILD)
    save(gru_step(seed=1), Path(copy))
    assert MISS in report(copy, way=way, environment=NO_CHILD)


@both_ways
def test_bytes_are_rewritten_once_in_a_process_and_never_written(model, way, cache):
    first, second = report(model, "bytes", "sessions=2", way=way).splitlines()
    assert first.endswith(": rewritten")
    assert second.endswith(HIT)
    assert not cache.exists()


def test_a_file_with_no_name_is_never_written(model, cache):
    with tempfile.TemporaryFile() as file:
        file.write(Path(model).read_bytes())
        file.flush()
        assert ": rewritten" in report(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    assert not cache.exists()


@both_ways
def test_a_model_with_nothing_to_gain_needs_one_child(way, tmp_path, cache):
    graph, feeds = negation(), {"x": np.ones(3, np.float32)}
    graph.graph.node[0].name = "secret"
    model = save(graph, tmp_path / "model.onnx")
    report(model, "bytes", way=way, feeds=feeds)
    assert "nothing to gain" in report(model, "bytes", way=way, feeds=feeds, environment=NO_CHILD)
    assert not any(b"secret" in file.read_bytes() for file in cache.glob("*/*"))


def test_a_large_file_with_nothing_to_gain_is_known_by_its_stamp(tmp_path, cache):
    g = Graph()
    model = save(g.model(g.Gather(np.zeros(5 << 20, "f"), g.input("i", [1]))), tmp_path / "m.onnx")
    report(model, feeds=g.feeds)
    (by_content,) = (file for file in cache.glob("*/record") if b"m.onnx" in file.read_bytes())
    shutil.rmtree(by_content.parent)
    assert "nothing left to rewrite" in report(model, feeds=g.feeds, environment=NO_CHILD)


def test_an_entry_has_the_documented_form(model, cache):
    report(model)
    entry = entry_with_model(cache)
    checksum, text = (entry / "record").read_bytes().split(b"\n", 1)
    assert hashlib.sha256(text).hexdigest() == checksum.decode()
    content = json.loads(text)
    assert content["key"] == entry.stem
    assert content["record"]["ops"] == ["TensorIterator"]
    for name, digest in content["files"].items():
        assert hashlib.sha256((entry / name).read_bytes()).hexdigest() == digest
    assert not any(path.stat().st_mode & 0o077 for path in (entry, *entry.iterdir()))


@pytest.mark.parametrize("harm", ["record", "*.onnx", "*.data", "writable"])
def test_a_doubtful_entry_is_not_used_and_is_rebuilt(model, cache, harm):
    report(model)
    entry = entry_with_model(cache)
    if harm == "writable":
        entry.chmod(0o770)
    else:
        (file,) = entry.glob(harm)
        content = bytearray(file.read_bytes())
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    assert MISS in report(model, environment=NO_CHILD)
    report(model)
    assert HIT in report(model, environment=NO_CHILD)


@needs_root
@pytest.mark.parametrize("is_added", [False, True])
def test_a_strangers_entry_is_not_used(model, cache, is_added):
    main(["cache", "add", model]) if is_added else report(model)
    for entry in cache.iterdir():
        os.chown(entry, NOBODY, NOBODY)
    assert MISS in report(model, environment=NO_CHILD)
    assert not ort_recurrent.status(ort_recurrent.InferenceSession(model)).origin


@both_ways
@pytest.mark.parametrize("folder", ["off", "/dev/null/cache"])
def test_it_needs_no_cache(model, way, folder):
    assert ": rewritten" in report(model, way=way, environment={"ORT_RECURRENT_CACHE": folder})


@both_ways
@pytest.mark.parametrize(
    ("python", "says"),
    [
        ("off", "Python may not be started"),
        ("/absent/python", "no Python was found at /absent/python"),
        ("python3", "give an absolute path"),
        ("/bin/false", "/bin/false gave no answer"),
    ],
)
def test_with_no_python_it_runs_as_stock_and_says_why_unasked(model, way, python, says):
    ours = host(model, FEEDS, way=way, environment={"ORT_RECURRENT_PYTHON": python})
    assert_same(ours.outputs, host(model, FEEDS).outputs)
    assert says in ours.log


def test_a_child_that_gets_half_of_a_model_stores_nothing(model, cache, tmp_path):
    """As when the host is killed while it sends."""
    half = tmp_path / "python"
    half.write_text(f'#!/bin/sh\nhead -c 5000 | {sys.executable} "$@"\n')
    half.chmod(0o755)
    assert "gave no answer" in report(model, environment={"ORT_RECURRENT_PYTHON": str(half)})
    assert not cache.exists()


def test_threads_that_load_one_model_share_one_child(model, capfd, monkeypatch):
    monkeypatch.setenv("ORT_RECURRENT_RUN_REPORT", "absent")
    runtime, library = (
        Runtime(CDLL(ORT_LIBRARY).OrtGetApiBase),
        ort_recurrent.get_library_path(rewrite=True),
    )
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(runtime.session, [model] * 3, [library] * 3))
    assert capfd.readouterr().err.count(HIT) == 2


def test_the_options_can_forbid_the_child(model):
    assert MISS in report(model, "config=ort_recurrent.python=off", way="option")


def test_a_name_in_the_log_stays_text(tmp_path):
    log = report(save(gru_step(), tmp_path / "a\x1b[2J.onnx"), environment=NO_CHILD)
    assert "a\\x1b[2J.onnx" in log


def test_cache_add_serves_every_host_that_loads_the_same_bytes(model, passes, capsys):
    assert main(["cache", "add", model]) == 0
    assert capsys.readouterr().out.count("rewritten") == 3
    for way in "run", "option":
        assert HIT in report(model, "bytes", way=way, environment=NO_CHILD)
    passes.clear()
    session = ort_recurrent.InferenceSession(Path(model).read_bytes())
    assert ort_recurrent.status(session).summary == HIT
    assert not passes
    main(["cache", "--json"])
    listed = json.loads(capsys.readouterr().out)["models"]
    assert sorted(each["for"] for each in listed) == ["Python", "option", "run"]


@pytest.mark.parametrize("private", ["model.onnx", "data"])
def test_cache_add_keeps_a_private_model_private(private, cache, capsys):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        model = save(gru_step(), Path(folder, "model.onnx"), is_external=True)
        for file in Path(folder).iterdir():
            file.chmod(0o600 if file.name == private else 0o644)
        assert main(["cache", "add", model, "--ort", str(ORT_LIBRARY)]) == 0
    assert f"cannot read {folder}/{private}" in capsys.readouterr().out.replace("\n", "")
    assert not any(path.stat().st_mode & 0o077 for path in cache.rglob("*"))


@needs_root
@pytest.mark.skipif(
    not ORT_LIBRARY or not all(map(is_public, (ORT_LIBRARY, Path(ort_recurrent.__file__)))),
    reason="another user cannot read the packages",
)
def test_cache_add_serves_another_user_of_a_read_only_image(monkeypatch):
    with tempfile.TemporaryDirectory() as image:
        os.chmod(image, 0o755)
        monkeypatch.setenv("ORT_RECURRENT_CACHE", f"{image}/cache")
        model = save(gru_step(), Path(image, "model.onnx"))
        assert main(["cache", "add", model]) == 0
        ours = host(model, FEEDS, "bytes", "log=1", way="option", environment=NO_CHILD, user=NOBODY)
        assert HIT in ours.log
        assert_same(ours.outputs, host(model, FEEDS).outputs, 2e-5)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["add"], "one or more models"),
        (["add", "absent.onnx"], "absent.onnx was not added"),
        (["add", __file__], "was not added"),
        (["show", "model.onnx"], "only with `cache add`"),
    ],
)
def test_cache_add_refuses(arguments, says, capsys):
    assert main(["cache", *arguments]) == 1
    assert says in capsys.readouterr().err


@pytest.mark.parametrize("folder", ["off", "/dev/null/cache"])
def test_cache_add_fails_if_it_cannot_write(model, folder, monkeypatch):
    monkeypatch.setenv("ORT_RECURRENT_CACHE", folder)
    assert main(["cache", "add", model]) == 1


def test_data_outside_the_models_folder_is_not_read(tmp_path):
    model = save(gru_step(), tmp_path / "inner/m.onnx", is_external=True)
    (tmp_path / "inner/data").rename(tmp_path / "secret")
    graph = onnx.load(model, load_external_data=False)
    for tensor in graph.graph.initializer[1:]:
        tensor.external_data[0].value = "../secret"
    Path(model).write_bytes(graph.SerializeToString())
    ours = host(model, FEEDS, way="run")
    assert ours.outputs is None
    assert "is not a file in the model's folder" in ours.log

"""The command line."""

import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import ort_recurrent
from graphs import Graph, gru_step, ops_in
from helpers import assert_close, stock
from ort_recurrent.cli import main
from ort_recurrent.cli.checking.trial_inputs import working_inputs

HOSTILE = "[bold red]\x1b[2J\u202e[/oops]"


@pytest.fixture
def path(tmp_path):
    g = Graph()
    x = g.input("x", g.random(9, 2, 16), ["steps", "batch", 16])
    y = g.scan(
        lambda b, h, x: [gru_step(b, x, h, 16, 32)] * 2, [g.random(1, 32)], [x], name=HOSTILE
    )[1]
    onnx.save(g.model(y), tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", x=g.random(9, 1, 16))
    return tmp_path / "model.onnx"


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == (status != 0)
        return status, out + err

    return run


def test_inspect(path, command):
    _, table = command("inspect", path)
    assert "[bold red]\\x1b[2J\\u202e[/oops]" in table
    assert "I=16 H=32" in table
    assert "becomes GRUSequence" in table
    (node,) = json.loads(command("inspect", path, "--json")[1])["nodes"]
    assert (node["node"], node["becomes"]) == (HOSTILE, "GRUSequence")


@pytest.mark.parametrize(
    "how", [[], ["--dim", "steps=3", "--dim", "x:1=1"], ["--inputs", "inputs.npz"]]
)
def test_an_optimised_model_runs_with_only_the_library(path, command, how, monkeypatch):
    monkeypatch.chdir(path.parent)
    assert command("optimize", path, "-o", "out.onnx", *how)[0] == 0
    assert ops_in(onnx.load("out.onnx")) == ["GRUSequence"]
    options, feeds = ort.SessionOptions(), dict(np.load("inputs.npz"))
    options.register_custom_ops_library(ort_recurrent.get_library_path())
    assert_close(
        ort.InferenceSession("out.onnx", options).run(None, feeds), stock(path).run(None, feeds)
    )
    assert sorted(file.name for file in path.parent.iterdir()) == [
        "inputs.npz",
        "model.onnx",
        "out.onnx",
    ]


def test_small_weights_report_their_error_and_size(path, command):
    out = path.with_name("out.onnx")
    status, text = command("optimize", path, "-o", out, "--weights", "int8", "--tolerance", 1e-6)
    assert (status, out.exists()) == (1, False)
    assert "exceeds --tolerance" in text
    report = json.loads(command("optimize", path, "-o", out, "--weights", "int8", "--json")[1])
    assert 1e-6 < report["error"] < report["tolerance"]
    assert out.stat().st_size == report["bytes_after"] < report["bytes_before"] / 2


def test_streamable(path, command):
    assert command("optimize", path, "-o", path.with_name("out.onnx"), "--streamable")[0] == 0
    assert len(onnx.load(path.with_name("out.onnx")).graph.input) > 1


def test_a_check_that_cannot_run_says_how_to_supply_inputs(tmp_path, command):
    g = Graph()
    onnx.save(
        g.model(g.Reshape(g.input("x", g.random(7, 1)), [7])), path := tmp_path / "model.onnx"
    )
    status, text = command("optimize", path, "-o", out := tmp_path / "out.onnx")
    assert (status, out.exists()) == (1, False)
    assert "--inputs FILE.npz" in text
    assert command("optimize", path, "-o", out, "--dim", "x:0=7")[0] == 0


def test_the_model_is_never_overwritten(path, command):
    before = path.read_bytes()
    (link := path.with_name("link.onnx")).symlink_to(path)
    assert command("optimize", path, "-o", link)[0] == 1
    assert path.read_bytes() == before


@pytest.mark.parametrize("dies", [False, True], ids=["disk full", "killed"])
def test_a_failed_write_leaves_the_old_output_whole(path, dies):
    (out := path.with_name("out.onnx")).write_bytes(b"old")
    # Past the limit, a write fails or, with the signal's default action, kills the process.
    code = "import signal, sys; from ort_recurrent.cli import main; "
    action = "SIG_DFL" if dies else "SIG_IGN"
    code += f"signal.signal(signal.SIGXFSZ, signal.{action}); sys.exit(main())"
    result = subprocess.run(
        [sys.executable, "-B", "-c", code, "optimize", path, "-o", out],
        preexec_fn=lambda: [
            resource.setrlimit(k, (n, n))
            for k, n in ((resource.RLIMIT_FSIZE, 4096), (resource.RLIMIT_CORE, 0))
        ],
        capture_output=True,
    )
    assert result.returncode == (-signal.SIGXFSZ if dies else 1)
    assert out.read_bytes() == b"old"


def test_bench(path, command):
    report = json.loads(command("bench", path, "--seconds", 0.01, "--json")[1])
    assert report["inputs"] == {"x": [16, 1, 16]}
    assert report["largest_difference"] < 1e-5
    assert report["speedup"] == report["stock"]["median_us"] / report["plugin"]["median_us"]
    assert 0.5 < report["recurrent_share"] <= 1
    assert not report["streaming"]
    assert (report["patch"], report["patch_speedup"]) == (report["plugin"], report["speedup"])


def test_bench_streams_a_model_with_state(tmp_path, command):
    g = Graph()
    x, h = g.input("x", g.random(1, 3), [1, 3]), g.input("h", g.random(1, 4), [1, 4])
    onnx.save(g.model(gru_step(g, x, h, 3, 4)), tmp_path / "cell.onnx")
    _, text = command("bench", tmp_path / "cell.onnx", "--seconds", 0.01)
    assert "per frame" in text
    assert "99th percentile" in text
    assert text.count("with patch") == text.count("with Stream") == 2
    report = json.loads(command("bench", tmp_path / "cell.onnx", "--seconds", 0.01, "--json")[1])
    assert report["patch"] != report["plugin"]
    assert report["patch_speedup"] == pytest.approx(
        report["stock"]["median_us"] / report["patch"]["median_us"]
    )


@pytest.mark.parametrize("name", ["inspect", "optimize", "bench"])
@pytest.mark.parametrize("content", [None, b"", b"hello\n", "truncated"])
def test_a_bad_file_is_one_line_that_names_it(path, command, name, content):
    bad = path.with_name("bad.onnx")
    if content is not None:
        bad.write_bytes(path.read_bytes()[:3000] if content == "truncated" else content)
    status, text = command(name, bad, *["-o", path.with_name("out.onnx")] * (name == "optimize"))
    assert status == 1
    assert "bad.onnx" in text


def test_generated_lengths_span_the_sequence():
    g = Graph()
    x = g.input("x", g.random(9, 2, 40), ["steps", "batch", 40])
    lengths = g.input("lengths", np.ones(2, np.int32), ["batch"])
    y = g.RNN(x, g.weights(1, 4, 40), g.weights(1, 4, 4), "", lengths, hidden_size=4)
    model = g.model(y, g.Gather(g.weights(3, 4), g.input("speaker", np.array(0), [])))
    feeds = working_inputs(stock(model), {}, [("steps", 30)], {})
    assert (feeds["lengths"].tolist(), feeds["speaker"]) == ([30], 1)


@pytest.mark.parametrize("x", [np.zeros((0, 1, 4)), np.full((3, 1, 4), np.nan)])
def test_inputs_that_leave_nothing_to_compare_do_not_pass_the_check(path, command, x):
    g = Graph()
    y = g.RNN(g.input("x", g.random(3, 1, 4)), g.weights(1, 4, 4), g.weights(1, 4, 4))
    onnx.save(g.model(y), path)
    np.savez(inputs := path.with_name("inputs.npz"), x=x)
    how = "--weights", "int8", "--tolerance", 0, "--inputs", inputs
    status, text = command("optimize", path, "-o", out := path.with_name("out.onnx"), *how)
    assert (status, out.exists()) == (1, False)
    assert "nothing to compare" in text


@pytest.mark.parametrize("x", [np.zeros(3, complex), np.array([None])])
def test_an_input_of_the_wrong_type_is_named(path, command, x):
    np.savez(inputs := path.with_name("inputs.npz"), x=x)
    assert "inputs.npz' holds 'x'" in command("bench", path, "--inputs", inputs)[1]


def test_the_output_stays_what_it_was(path, command):
    os.mkfifo(pipe := path.with_name("pipe"))
    assert command("optimize", path, "-o", pipe)[0] == 1
    assert pipe.is_fifo()
    (private := path.with_name("private.onnx")).touch(0o600)
    (link := path.with_name("link.onnx")).symlink_to(private)
    assert command("optimize", path, "-o", link)[0] == 0
    assert (link.is_symlink(), private.stat().st_mode & 0o777) == (True, 0o600)
    assert "runs only with the plugin" in command("bench", private)[1]


@pytest.fixture
def planned_path(tmp_path):
    g = Graph()
    x = g.input("x", g.random(9, 2, 16), ["steps", "batch", 16])

    def step(b, h, x):
        mixed = b.MatMul(b.Add(h, x), b.weights(16, 16), name=HOSTILE)
        return [b.Sin(mixed, name="wave")] * 2

    onnx.save(g.model(g.scan(step, [g.random(1, 16)], [x], name=HOSTILE)[1]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_inspect_prints_the_plan_for_the_given_sizes(planned_path, command):
    _, text = command("inspect", planned_path, "--plan", "--dim", "steps=7", "--dim", "batch=1")
    assert "for 7 step(s) in chunks of 7" in text and "7 times:" in text
    assert "= Sin(" in text and " cycles, for Sin r" in text
    assert "after lowering" not in text and "\x1b" not in text


def test_inspect_prints_the_plan_after_each_pass(planned_path, command):
    arguments = "inspect", planned_path, "--each-pass", "--dim", "steps=7", "--dim", "batch=1"
    _, text = command(*arguments)
    assert "after lowering" in text and "after segments" in text
    assert "after guards" not in text  # which changed nothing
    (plan,) = json.loads(command(*arguments, "--json")[1])["plans"]
    assert plan["node"] == HOSTILE
    assert plan["text"] == plan["passes"]["memory"] != plan["passes"]["lowering"]


def test_bench_traces_each_task_to_the_models_nodes(planned_path, command):
    arguments = "bench", planned_path, "--seconds", 0.01, "--dim", "steps=7", "--dim", "batch=1"
    tasks = json.loads(command(*arguments, "--json")[1])["tasks"]
    by_kind = {task["kind"]: task for task in tasks}
    assert by_kind["product"]["nodes"] == [HOSTILE] and by_kind["Sin"]["nodes"] == ["wave"]
    assert by_kind["Sin"]["runs"] == 7 and by_kind["Sin"]["microseconds"] > 0
    assert sum(task["share"] for task in tasks) == pytest.approx(1)
    _, text = command(*arguments)
    assert "wave" in text and "\x1b" not in text

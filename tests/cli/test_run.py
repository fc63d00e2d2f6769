"""`ort-recurrent run`, on small programs and on real libraries that know nothing of us."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

from helpers import ROOT
from starts import Lstm, output_of, python

RUN = [sys.executable, "-m", "ort_recurrent", "run"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")

WORKERS = """
import multiprocessing, subprocess, sys

def load():
    from onnxruntime import InferenceSession
    InferenceSession(sys.argv[1])

if __name__ == "__main__":
    load()
    worker = multiprocessing.get_context("spawn").Process(target=load)
    worker.start()
    worker.join()
    code = "import sys, ort_recurrent; ort_recurrent.enable(); import onnxruntime as ort; "
    subprocess.run([sys.executable, "-c", code + "ort.InferenceSession(sys.argv[1])", sys.argv[1]])
"""


def test_every_process_is_patched_and_reports(tmp_path, cache):
    path = Lstm().save(tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(WORKERS)
    command = [*RUN, "--report", sys.executable, tmp_path / "app.py", path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert output_of(result) == ""
    line = f"ort-recurrent: {path}: rewritten"
    assert result.stderr.splitlines() == [line, *[f"{line} (from the cache)"] * 2]


def test_patterns_reach_a_child_in_another_folder(tmp_path):
    names = "a.onnx", "sub/a.onnx", "sub/b, c.onnx", "sub/d.bin"
    paths = [Lstm().save(tmp_path / name) for name in names]
    load = "import sys, onnxruntime as o; [o.InferenceSession(path) for path in sys.argv[1:]]"
    code = "import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]], cwd='sub')"
    patterns = "--only", "*.onnx", "--skip", "./a.onnx", "--skip", "b, c.*"
    command = [*RUN, "--report", *patterns, sys.executable, "-c", code, "-c", load, *paths]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.stderr.splitlines() == [
        f"ort-recurrent: {paths[0]}: left as it is: it matches '{paths[0]}' in skip",
        f"ort-recurrent: {paths[1]}: rewritten",
        f"ort-recurrent: {paths[2]}: left as it is: it matches 'b, c.*' in skip",
        f"ort-recurrent: {paths[3]}: left as it is: it matches none of '*.onnx' in only",
    ]


def test_an_empty_pattern_is_refused():
    result = python("print('ran')", before=[*RUN, "--only", ""])
    assert (result.returncode, result.stdout) == (2, "") and "is empty" in result.stderr


def test_weights_are_passed_on_and_nothing_is_said(tmp_path):
    code = """
import sys, onnxruntime as ort
model = ort.InferenceSession(sys.argv[1])._ort_recurrent.running.model.read().joined()
print(any(tensor.data_type == tensor.INT8 for tensor in model.graph.initializer))
"""
    result = python(code, Lstm().save(tmp_path / "m.onnx"), before=[*RUN, "--weights", "int8"])
    assert (output_of(result), result.stderr) == ("True", "")


def test_a_process_without_ort_is_as_it_would_be(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'mine'")
    code = """
import sys, sitecustomize
print(sitecustomize.mark, sorted(sys.modules), sys.path, sys.argv[1:])
"""
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    arguments = "--report", "a b", "", "--", "-h"
    theirs, ours = (python(code, *arguments, before=run, PYTHONPATH=path) for run in ((), RUN))
    assert output_of(ours) == output_of(theirs) and ours.stdout.startswith("mine")


def test_the_command_itself_imports_little():
    code = "import sys, ort_recurrent.cli; print({'numpy', 'onnxruntime', 'rich'} & {*sys.modules})"
    assert output_of(python(code)) == "set()"


def test_exit_statuses():
    assert python("raise SystemExit(7)", before=RUN).returncode == 7
    for command, status in (["no-such-program"], 127), ([], 2):
        result = subprocess.run([*RUN, *command], capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (status, "")
        assert result.stderr.startswith("ort-recurrent: error:")


@posix
def test_signals_reach_the_command():
    code = """
import signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
print(flush=True)
time.sleep(60)
"""
    with subprocess.Popen([*RUN, sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 9
    assert subprocess.run([*RUN, "--", "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


def test_a_python_that_lacks_the_package_still_runs(tmp_path):
    code = """
import sys
sys.modules["ort_recurrent"] = None
import onnxruntime
onnxruntime.InferenceSession(sys.argv[1])
"""
    result = python(code, Lstm().save(tmp_path / "model.onnx"), before=RUN)
    assert output_of(result) == "" and "is not patched" in result.stderr


@pytest.mark.parametrize("library", ["silero_vad", "faster_whisper", "piper", "livekit", "pipecat"])
def test_real_libraries_give_the_same_results(library):
    for module in [library, "torch"] if library == "silero_vad" else [library]:
        if not importlib.util.find_spec(module):
            pytest.skip(f"needs {module}")
    command = [sys.executable, ROOT / "benchmarks/library_programs.py", library]
    theirs, ours = (
        subprocess.run([*before, *command], capture_output=True, text=True)
        for before in ([], [*RUN, "--report"])
    )
    reports = [line for line in ours.stderr.splitlines() if line.startswith("ort-recurrent:")]
    assert reports and all(line.endswith(".onnx: rewritten") for line in reports), ours.stderr
    expected, actual = (json.loads(output_of(result)) for result in (theirs, ours))
    assert actual["result"] == expected["result"] and expected["result"]
    assert actual["scores"] == pytest.approx(expected["scores"], abs=1e-4)

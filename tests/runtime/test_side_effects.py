"""Loading a model through us changes nothing in the process that stock ORT would not."""

import platform
import sys

import onnx
import pytest

from session_models import gru_step, save
from starts import output_of, python

pytestmark = [
    pytest.mark.usefixtures("cache"),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="ORT flushes only on x86")

PRELUDE = """
import sys, onnxruntime as ort, ort_recurrent
path = sys.argv[1]
def options(flushes):
    made = ort.SessionOptions()
    made.add_session_config_entry("session.set_denormal_as_zero", str(int(flushes)))
    return made
def show():
    print(sys.float_info.min / 4 == 0)
"""


@pytest.fixture
def path(tmp_path):
    """Return a model with a constant that the pass has ORT compute."""
    model = gru_step()
    model.graph.initializer[-1].name = "raw"
    model.graph.node.insert(0, onnx.helper.make_node("Sin", ["raw"], ["recurrence"]))
    return save(model, tmp_path / "model.onnx")


@on_x86
@pytest.mark.parametrize(
    "load",
    [
        "ort_recurrent.patch(); ort.InferenceSession(path, options(True))",
        "ort_recurrent.patch(); ort.InferenceSession(open(path, 'rb').read(), options(True))",
        "ort_recurrent.InferenceSession(path, options(True))",
        "ort_recurrent.InferenceSession(ort_recurrent.rewrite(path), options(True))",
        "ort_recurrent.explain(path); ort.InferenceSession(path, ort_recurrent.enable(options(1)))",
    ],
)
def test_the_programs_first_session_decides_about_denormals(path, load):
    for _ in ("miss", "hit"):
        assert output_of(python(f"{PRELUDE}\n{load}\nshow()", path)) == "True"


@on_x86
def test_no_later_session_decides_about_denormals(path):
    code = """
ort_recurrent.rewrite(path)
show()
ort_recurrent.InferenceSession(path)
ort_recurrent.InferenceSession(path, options(True))
show()
"""
    assert output_of(python(PRELUDE + code, path)).split() == ["False", "False"]


@on_x86
def test_constants_that_were_flushed_serve_no_other_process(path, cache):
    for flushes in (True, False):
        output_of(
            python(f"{PRELUDE}ort_recurrent.InferenceSession(path, options({flushes}))", path)
        )
    assert len(list(cache.rglob("*.onnx"))) == 2


STATE = """
import logging, os, pickle, random, signal, tempfile, warnings, numpy as np
def state():
    return {
        "environment": dict(os.environ),
        "files": os.listdir(),
        "descriptors": os.listdir("/proc/self/fd"),
        "threads": len(os.listdir("/proc/self/task")),
        "random": (random.getstate(), pickle.dumps(np.random.get_state())),
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "logging": (logging.root.level, list(logging.root.handlers)),
        "numpy": np.geterr(),
        "temporary folder": tempfile.tempdir,
    }
os.chdir(sys.argv[2])
settings = options(False)
settings.enable_profiling = True
os.remove(ort.InferenceSession(path, settings).end_profiling())
before = state()
ort_recurrent.patch()
for kind in (ort.InferenceSession, ort_recurrent.InferenceSession):
    session = kind(path, settings)
    assert session._ort_recurrent.running
    os.remove(session.end_profiling())
del session
print([name for name, value in state().items() if value != before[name]])
"""


@pytest.mark.parametrize("is_external", [False, True])
def test_a_load_leaves_no_trace_and_says_nothing(tmp_path, is_external):
    path = save(gru_step(), tmp_path / "models/model.onnx", is_external)
    result = python(PRELUDE + STATE, path, tmp_path / "models")
    assert (output_of(result), result.stderr) == ("[]", "")

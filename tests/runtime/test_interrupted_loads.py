"""An exception from a signal handler ends a load at any moment, and leaves nothing half done."""

import itertools
import shutil
import signal
import sys

import onnxruntime as ort
import pytest

import ort_recurrent
from helpers import assert_close, options
from session_models import CPU, FEEDS, both_ways, gru_step, save
from starts import is_rewritten, output_of, python

pytestmark = [
    pytest.mark.usefixtures("cache"),
    pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs POSIX"),
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
]
ERRORS = [TimeoutError, ValueError, RuntimeError, KeyboardInterrupt, ImportError, AttributeError]
# A handler runs as a function starts, or as one of C returns.
EVENTS = "call", "c_return"


def is_inside_a_load(frame):
    """ORT's constructor has its own ways, and Python drops what a finalizer raises."""
    if frame.f_back.f_code is ort.InferenceSession.__init__.__code__:
        return False  # as it is for ORT's own step
    files = []
    while frame:
        files.append(frame.f_code.co_filename)
        frame = frame.f_back
    is_finalizer = any(file.endswith(("weakref.py", "weakrefset.py")) for file in files)
    return not is_finalizer and sum("/ort_recurrent/runtime/" in file for file in files) > 1


def run_watched(action, watch):
    def profile(frame, event, _):
        if event in EVENTS:
            watch(frame, (frame.f_code, frame.f_lineno, event))

    sys.setprofile(profile)
    try:
        action()
    finally:
        sys.setprofile(None)


def moments_of(action):
    """Return the places at which the runtime, or a library that it calls, can be interrupted."""
    moments = {}

    def note(frame, moment):
        while "/ort_recurrent/" not in frame.f_code.co_filename and frame.f_back:
            frame = frame.f_back
        is_ours = any(f"/{part}/" in frame.f_code.co_filename for part in ("runtime", "base"))
        if is_ours and not moment[0].co_flags & 0x20:  # Python may close a generator as garbage
            moments[moment] = None

    run_watched(action, note)
    return list(moments)


def interrupt(action, moment, kind):
    """Assert that the handler's exception comes out, if the action gets to that moment."""
    raised = []

    def handler(number, frame):
        raised.append(kind("time is up"))
        raise raised[0]

    def watch(frame, now):
        if now == moment and not raised and is_inside_a_load(frame):
            signal.raise_signal(signal.SIGUSR1)

    before, caught = signal.signal(signal.SIGUSR1, handler), []
    try:
        run_watched(action, watch)
    except kind as error:
        caught.append(error)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert caught == raised, moment
    return bool(raised)


@both_ways
@pytest.mark.parametrize("is_hit", [False, True])
@pytest.mark.parametrize("stride", [17, pytest.param(1, marks=pytest.mark.slow)])
def test_at_any_moment_of_a_load(open_ours, is_hit, stride, tmp_path, cache, capsys):
    path = save(gru_step(), tmp_path / "model.onnx", is_external=True)
    expected = ort.InferenceSession(path).run(None, FEEDS)

    def load():
        return open_ours(path, options())

    def prepare():
        ort_recurrent.unpatch()
        if not is_hit:
            shutil.rmtree(cache)

    load()
    prepare()
    moments, count = moments_of(load), 0
    kinds = itertools.cycle(ERRORS)
    for moment in moments[::stride]:
        for kind in {TimeoutError, next(kinds)}:
            prepare()
            count += interrupt(load, moment, kind)
            session = load()
            assert is_rewritten(session)
            assert_close(session.run(None, FEEDS), expected)
    assert count > len(moments) / stride
    assert "Falling back" not in capsys.readouterr().out


DURING_AN_IMPORT = """
import signal, sys, onnxruntime as ort, ort_recurrent
def handler(number, frame):
    raise TimeoutError
class Alarm:
    def find_spec(self, name, *_):
        if name == "onnx.gen_proto":  # late in the import of onnx
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGUSR1)
signal.signal(signal.SIGUSR1, handler)
sys.meta_path.insert(0, Alarm())
def load():
    with ort_recurrent.patch():
        return ort.InferenceSession(sys.argv[1])._ort_recurrent.running is not None
def step():
    stream = ort_recurrent.Stream(ort.InferenceSession(sys.argv[1]))
    return "scores" in stream.step({"frame": [[[0.0] * 32]]})
try:
    globals()[sys.argv[2]]()
except TimeoutError:
    print("onnx" in sys.modules and globals()[sys.argv[2]]())
"""


@pytest.mark.parametrize("action", ["load", "step"])
def test_one_during_the_import_of_onnx_does_not_break_it(action, tmp_path):
    path = save(gru_step(), tmp_path / "model.onnx")
    assert output_of(python(DURING_AN_IMPORT, path, action)) == "True"


@both_ways
def test_set_providers_can_be_repeated_after_one(open_ours, tmp_path):
    path = save(gru_step(), tmp_path / "model.onnx")
    session = open_ours(path, options(), weights="int8")
    expected = session.run(None, FEEDS)

    def restart():
        session.set_providers(CPU)

    for moment, kind in zip(moments_of(restart)[::5], itertools.cycle(ERRORS)):
        interrupt(restart, moment, kind)
        restart()
        assert session._model_path == path and session._enable_fallback
        assert_close(session.run(None, FEEDS), expected, tolerance=1e-7)

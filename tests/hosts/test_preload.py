"""Which programs `run` reaches, and that it changes nothing in the others."""

import shlex
import shutil
import signal
import subprocess
import sys
from ctypes import CDLL, CFUNCTYPE, addressof, c_int, c_void_p, cast, create_string_buffer
from pathlib import Path

import pytest

import ort_recurrent
from helpers import ROOT, assert_same
from native_hosts import ORT_HEADERS, ORT_LIBRARY, REPORT, RUN, built, host, needs_hosts
from ort_recurrent.runtime.sessions.selection import select
from session_models import FEEDS, gru_step, save
from starts import output_of, python

pytestmark = [needs_hosts, pytest.mark.usefixtures("cache")]

PRELOADED = Path(ort_recurrent.get_library_path()).with_name("libort_recurrent_preload.so")


@pytest.fixture
def model(tmp_path):
    return save(gru_step(), tmp_path / "models" / "step[1].onnx")


def test_a_host_that_loads_ort_by_name(model):
    program = built("tests/native/host.cc", f'-DLOADS_BY_NAME="{ORT_LIBRARY}"')
    ours = host(model, FEEDS, flags=REPORT, command=[program])
    assert ours.log == f"ort-recurrent: {model}: rewritten\n"
    assert_same(ours.outputs, host(model, FEEDS).outputs, 2e-5)


TWO_RUNTIMES = """
import ctypes, sys
sys.path.insert(0, sys.argv[1])
import numpy as np, onnxruntime as ort
from c_streams import Runtime, CStream
from session_models import FEEDS

model, module, second = sys.argv[2:]
find_base = ctypes.CDLL(module).BaseOfItsOwnRuntime
runtimes = [Runtime(find_base), Runtime(ctypes.CDLL(second).OrtGetApiBase)]
streams = [CStream(each.session(model)) for each in runtimes]
expected = ort.InferenceSession(model).run(["scores"], FEEDS)[0]
for stream in streams:
    scores = stream.step({"frame": FEEDS["frame"]})["scores"]
    np.testing.assert_allclose(scores, expected, atol=1e-6)
print(len({each.table for each in runtimes}))
"""


def test_pythons_runtime_a_modules_own_and_a_third_in_one_process(model, tmp_path):
    source = tmp_path / "module.c"
    source.write_text(
        "#include <onnxruntime_c_api.h>\n"
        "const OrtApiBase* BaseOfItsOwnRuntime(void) { return OrtGetApiBase(); }\n"
    )
    module = built(str(source), "-shared", "-fPIC", "-O2")  # which makes that a tail call
    second = shutil.copy(ORT_LIBRARY, tmp_path / "second.so")
    done = python(
        TWO_RUNTIMES, ROOT / "tests/support", model, module, second, before=[*RUN, *REPORT]
    )
    assert output_of(done) == "2"
    assert done.stderr.count(": rewritten") == 3


@pytest.mark.parametrize(
    ("only", "skip"),
    [
        (["*.onnx"], []),
        (["step[1].onnx"], []),
        (["models/step*"], ["other"]),
        (["a", "b/step*"], []),
        ([], ["step?[!x]?.onnx"]),
        (["*"], ["/*/models/*"]),
        (["<bytes>"], []),
    ],
)
@pytest.mark.parametrize("as_bytes", [False, True])
def test_patterns_choose_as_they_do_in_python(model, only, skip, as_bytes):
    flags = [*(f"--only={each}" for each in only), *(f"--skip={each}" for each in skip), *REPORT]
    no_child = {"ORT_RECURRENT_PYTHON": "off"}
    log = host(model, FEEDS, *["bytes"] * as_bytes, flags=flags, environment=no_child).log
    assert (
        select(only, skip).why_skipped(None if as_bytes else model) or "not in the cache"
    ) in log


def test_the_report_says_if_no_model_was_reached(model):
    done = subprocess.run([*RUN, *REPORT, "sh", "-c", "exit 3"], capture_output=True, text=True)
    assert done.returncode == 3
    assert "no model was reached" in done.stderr
    loads = "import onnxruntime, sys; onnxruntime.InferenceSession(sys.argv[1])"
    assert "no model" not in python(loads, model, before=[*RUN, *REPORT]).stderr


def test_a_command_under_the_report_gets_its_signals():
    command = [*RUN, *REPORT, "sh", "-c", "sleep 0.5; echo; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.stdout.read() == b""  # so the sleeper is gone too
        assert process.wait(10) == -signal.SIGTERM


def test_it_needs_only_libc_and_loads_nothing_more():
    needed = subprocess.check_output(["readelf", "--dynamic", PRELOADED], text=True)
    assert {
        line.split("[")[1].split(".")[0] for line in needed.splitlines() if "NEEDED" in line
    } <= {"libc", "libdl"}

    def libraries(*before):
        maps = subprocess.check_output([*before, "cat", "/proc/self/maps"], text=True)
        return {Path(line.split()[-1]).name for line in maps.splitlines() if ".so" in line}

    assert libraries(*RUN) - libraries() == {PRELOADED.name}


def test_a_program_without_ort_finds_none():
    code = "import ctypes; print(hasattr(ctypes.CDLL(None), 'OrtGetApiBase'))"
    assert output_of(python(code, before=RUN)) == "False"


@pytest.mark.parametrize(
    ("body", "flags"),
    [
        ("int main(void) { return 0; }", ["-fsanitize=address"]),
        (
            "#include <onnxruntime_c_api.h>\n#pragma weak OrtGetApiBase\n"
            "int main(void) { return OrtGetApiBase && OrtGetApiBase()->GetApi(25); }",
            [],
        ),
        (
            "#define _GNU_SOURCE\n#include <dlfcn.h>\nvoid OrtGetApiBase(void) {}\n"
            'int main(void) { return !dlsym(RTLD_DEFAULT, "OrtGetApiBase"); }',
            ["-rdynamic"],
        ),
    ],
    ids=["sanitized", "weak reference", "its own entry point"],
)
def test_an_odd_program_runs_as_before(body, flags, tmp_path):
    (tmp_path / "odd.c").write_text(body)
    subprocess.run(
        ["cc", "-I", ORT_HEADERS, *flags, "odd.c", "-o", "odd"], cwd=tmp_path, check=True
    )
    assert subprocess.run([*RUN, "setarch", "-R", tmp_path / "odd"]).returncode == 0


def test_the_report_keeps_the_status_and_the_output_of_a_command():
    command = shlex.join([*RUN, *REPORT, "sh", "-c", "exit 7"])
    done = subprocess.run(["bash", "-c", f"trap '' CHLD; exec {command} 2>&-"], capture_output=True)
    assert (done.returncode, done.stdout) == (7, b"")


def test_the_next_symbol_is_still_the_callers_next(tmp_path):
    source = tmp_path / "wrapper.c"
    source.write_text(
        "#define _GNU_SOURCE\n#include <dlfcn.h>\n"
        "int getpagesize(void) { return -1; }\n"
        'int next(void) { return ((int (*)(void))dlsym(RTLD_NEXT, "getpagesize"))(); }\n'
    )
    wrapper = built(str(source), "-shared", "-fPIC")
    code = "import ctypes; print(ctypes.CDLL(None).next() > 0)"
    for order in f"{wrapper}:{PRELOADED}", f"{PRELOADED}:{wrapper}":
        assert output_of(python(code, LD_PRELOAD=order)) == "True"


def test_an_old_runtime_runs_as_stock_and_is_told_so(capfd):
    """Plays ORT 1.24, which prints a complaint if it is asked for a later API."""
    asked, version = [], create_string_buffer(b"1.24.1")
    get_api = CFUNCTYPE(c_void_p, c_int)(asked.append)
    get_version = CFUNCTYPE(c_void_p)(lambda: addressof(version))
    base = (c_void_p * 2)(cast(get_api, c_void_p), cast(get_version, c_void_p))
    library = CDLL(ort_recurrent.get_library_path(rewrite=True))
    library.OrtRecurrentWrapApi.restype = library.RegisterCustomOps.restype = c_void_p
    assert library.OrtRecurrentWrapApi(base) == addressof(base)
    assert library.RegisterCustomOps(None, base) is None
    assert capfd.readouterr().err.count("1.25 or later, but the program has 1.24.1") == 2
    assert not asked


def test_a_package_in_a_folder_with_a_space(model, tmp_path):
    site = tmp_path / "my packages"
    shutil.copytree(PRELOADED.parent, site / "ort_recurrent")
    environment = {"PYTHONPATH": str(site), "ORT_RECURRENT_PYTHON": sys.executable}
    assert host(model, FEEDS, flags=REPORT, environment=environment).log.endswith(": rewritten\n")

"""Registration, and the undocumented ORT behaviour that it rests on."""

import os
import subprocess
import sys
from ctypes import CDLL, CFUNCTYPE, addressof, c_char_p, c_int, c_void_p, cast, create_string_buffer

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import oracle
import ort_recurrent
from helpers import (
    GATES,
    assert_close,
    declare,
    enabled,
    make_model,
    random_tensors,
    standard_model,
)


def runs_our_kernel(options, op="LSTM"):
    """Equal outputs would not tell, but the wording of an error does."""
    tensors = random_tensors(np.random.default_rng(0), op, 2, 1, 3, 4)
    tensors["sequence_lens"] = np.array([3], np.int32)
    model, feeds = standard_model(op, tensors, hidden_size=4)
    session = ort.InferenceSession(model.SerializeToString(), options)
    with pytest.raises(Exception, match="sequence_lens") as caught:
        session.run(None, feeds)
    return "ort_recurrent" in str(caught.value)


def python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("op", GATES)
def test_the_standard_kernel_is_replaced_in_that_session_alone(op):
    assert runs_our_kernel(ort_recurrent.enable(), op)
    assert not runs_our_kernel(ort.SessionOptions(), op)


def test_registering_again_is_safe():
    options = ort.SessionOptions()
    assert ort_recurrent.enable(ort_recurrent.enable(options)) is options
    options.register_custom_ops_library(ort_recurrent.get_library_path())
    assert runs_our_kernel(options)


def test_the_standard_ops_can_be_left_alone():
    assert not runs_our_kernel(ort_recurrent.enable(replace_standard=False))
    options = ort.SessionOptions()
    options.add_session_config_entry("ort_recurrent.replace_standard", "0")
    options.register_custom_ops_library(ort_recurrent.get_library_path())
    assert not runs_our_kernel(options)
    with pytest.raises(ValueError, match="already replace"):
        ort_recurrent.enable(ort_recurrent.enable(), replace_standard=False)


def test_enable_does_not_import_onnx():
    code = "import sys, ort_recurrent as r; r.enable(); print('onnx' in sys.modules)"
    assert python(code).stdout == "False\n"


def test_a_runtime_that_is_too_old_is_told_so():
    """Plays ORT 1.24, whose GetApi has nothing for a later version."""
    messages = []
    create_status = CFUNCTYPE(c_void_p, c_int, c_char_p)(
        lambda code, text: messages.append(text) or 1
    )
    api, version = (c_void_p * 1)(cast(create_status, c_void_p)), create_string_buffer(b"1.24.1")
    get_api = CFUNCTYPE(c_void_p, c_int)(lambda wanted: addressof(api) if wanted <= 24 else None)
    get_version = CFUNCTYPE(c_void_p)(lambda: addressof(version))
    base = (c_void_p * 2)(cast(get_api, c_void_p), cast(get_version, c_void_p))
    assert CDLL(ort_recurrent.get_library_path()).RegisterCustomOps(None, base) == 1
    assert messages == [b"ort_recurrent needs ONNX Runtime 1.25 or later, but this is 1.24.1"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_the_library_exports_only_its_own_names_and_links_no_runtime():
    path = ort_recurrent.get_library_path()
    names = subprocess.check_output(["nm", "-DjC", "--defined-only", path], text=True).splitlines()
    own = "OrtRecurrent", "ort_recurrent::ort::"
    assert [name for name in names if not name.startswith(own)] == ["RegisterCustomOps"]
    needed = subprocess.check_output(["readelf", "--dynamic", path], text=True)
    assert not [name for name in ("libpython", "libonnxruntime", "libhwy") if name in needed]


def test_an_unknown_target_is_an_error():
    result = python("import ort_recurrent as r; r.enable()", ORT_RECURRENT_TARGET="avx9")
    assert result.returncode == 1
    assert "ORT_RECURRENT_TARGET must be one of" in result.stderr


@pytest.mark.parametrize("opset", [7, 14, 22])
def test_in_a_loop_body_with_outer_weights(opset):
    tensors = random_tensors(np.random.default_rng(1), "GRU", 3, 2, 4, 5, 1, ["B", "initial_h"])
    body = helper.make_graph(
        [
            helper.make_node("GRU", ["X", "W", "R", "B", "", "h"], ["", "next"], hidden_size=5),
            helper.make_node("Identity", ["go"], ["again"]),
        ],
        "body",
        [declare("i", np.int64, []), declare("go", bool, []), declare("h")],
        [declare("again", bool, []), declare("next")],
    )
    loop = helper.make_node("Loop", ["twice", "yes", "initial_h"], ["last"], body=body)
    constants = {k: v for k, v in tensors.items() if k != "X"} | {"twice": np.int64(2), "yes": True}
    model = make_model([loop], [declare("X")], [declare("last")], constants, opset)
    expected = oracle.run("GRU", tensors | {"X": np.tile(tensors["X"], (2, 1, 1))}, {})[1]
    assert_close(enabled(model).run(None, {"X": tensors["X"]}), [expected])


def test_an_overridden_initializer_is_not_a_constant():
    tensors = random_tensors(np.random.default_rng(2), "RNN", 3, 2, 4, 5)
    model, feeds = standard_model("RNN", tensors)
    model.graph.input.append(declare("R"))
    session, other = enabled(model), {"R": -tensors["R"]}
    assert_close(session.run(None, feeds), oracle.run("RNN", tensors, {}))
    assert_close(session.run(None, feeds | other), oracle.run("RNN", tensors | other, {}))


@pytest.mark.parametrize("suffix", [".onnx", ".ort"])
def test_a_model_that_ort_saved_loads_again(tmp_path, suffix):
    tensors = random_tensors(np.random.default_rng(3), "LSTM", 3, 2, 4, 5)
    model, feeds = standard_model("LSTM", tensors, hidden_size=5)
    options = ort_recurrent.enable()
    options.optimized_model_filepath = saved = str(tmp_path / f"saved{suffix}")
    ort.InferenceSession(model.SerializeToString(), options)
    assert_close(enabled(saved).run(None, feeds), oracle.run("LSTM", tensors, {}))


def test_the_callers_subnormals_survive_a_run():
    model, feeds = standard_model(
        "GRU", random_tensors(np.random.default_rng(4), "GRU", 3, 2, 4, 5)
    )
    enabled(model).run(None, feeds)
    assert (np.float32(2e-38) * np.float32(0.25)).view(np.uint32) != 0

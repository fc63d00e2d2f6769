"""The choice of an instruction set, and the kernels' tests again on each slower one."""

import os
import platform
import shutil
import subprocess
import sys

import pytest

import ort_recurrent
from helpers import ROOT, SANITIZED
from ort_recurrent import _core
from ort_recurrent._core import supported_targets

KERNEL_TESTS = [
    "kernels/test_standard_ops.py",
    "kernels/test_non_finite.py",
    "kernels/test_kernels.py",
    "kernels/test_small_weights.py",
    "compiler/test_smaller_layers.py::test_convolutions",
    "kernels/test_packed_cells.py",
    "planner/test_less_work.py",
    "planner/test_lanes.py",
    "compiler/test_smaller_models.py::test_sums_with_a_larger_matrix_are_exact",
    "compiler/test_smaller_models.py::test_every_level_and_tie",
    "compiler/test_smaller_models.py::test_a_float16_state_is_rounded_in_each_step_and_nowhere_else",
    "planner/test_tensor_iterator.py",
    "compiler/test_compiled_ops.py",
    "kernels/test_stored_models.py::test_a_stored_model_gives_its_stored_outputs",
    "kernels/test_targets.py::test_the_target_is_the_one_asked_for_or_the_fastest",
]


def test_the_target_is_the_one_asked_for_or_the_fastest():
    wanted = os.environ.get("ORT_RECURRENT_TARGET", supported_targets()[-1])
    assert ort_recurrent.cpu_target() == wanted


@pytest.mark.parametrize("target", supported_targets()[:-1])
def test_kernels_on(target):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *KERNEL_TESTS],
        cwd=ROOT / "tests",
        env=os.environ | {"ORT_RECURRENT_TARGET": target},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]


# Loads the extension alone: NumPy and ORT start slowly under qemu, and have needs of their own.
PRINT_TARGET = "import sys; sys.path.append(sys.argv[1]); import _core; print(_core.cpu_target())"


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64") or SANITIZED,
    reason="needs qemu-x86_64, and a build for it without sanitizers",
)
@pytest.mark.parametrize(
    ("cpu", "target"),
    [
        ("Haswell", "avx2"),
        ("EPYC", "avx2"),
        ("Dhyana", "avx2"),  # Hygon
        ("Haswell,vendor=CentaurHauls", "avx2"),  # Zhaoxin has both of these names
        ("Haswell,vendor=  Shanghai  ", "avx2"),
        ("Haswell,-f16c", "sse2"),
        ("Haswell,-fma", "sse2"),
        ("Haswell,-avx2", "sse2"),
        ("Haswell,-bmi2", "sse2"),
        ("Haswell,-xsave", "sse2"),  # the system would not save the wide registers
        ("Nehalem", "sse2"),
    ],
)
def test_the_target_on_an_emulated_cpu(cpu, target, monkeypatch):
    monkeypatch.delenv("ORT_RECURRENT_TARGET", raising=False)
    python = [sys.executable, "-S", "-c", PRINT_TARGET, os.path.dirname(_core.__file__)]
    result = subprocess.run(["qemu-x86_64", "-cpu", cpu, *python], capture_output=True, text=True)
    assert result.stdout.strip() == target, result.stderr

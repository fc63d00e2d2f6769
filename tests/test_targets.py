"""The kernels' tests again, on each slower instruction set that this CPU has."""

import os
import subprocess
import sys

import pytest

import ort_recurrent
from helpers import ROOT
from ort_recurrent._core import supported_targets

KERNEL_TESTS = [
    "test_standard_ops.py",
    "test_kernels.py",
    "test_small_weights.py",
    "test_tensor_iterator.py",
    "test_stored_models.py::test_a_stored_model_gives_its_stored_outputs",
]


def test_the_target_is_the_one_asked_for_or_the_fastest():
    wanted = os.environ.get("ORT_RECURRENT_TARGET", supported_targets()[-1])
    assert ort_recurrent.cpu_target() == wanted


@pytest.mark.parametrize("target", supported_targets()[:-1])
def test_kernels_on(target):
    tests = [*KERNEL_TESTS, "test_targets.py::test_the_target_is_the_one_asked_for_or_the_fastest"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests],
        cwd=ROOT / "tests",
        env=os.environ | {"ORT_RECURRENT_TARGET": target},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:]

"""The programs and plans of the test models change only when someone means them to."""

import subprocess
import sys

import pytest

from helpers import ROOT
from ort_recurrent._core import supported_targets

KEPT = ROOT / "tests/kept_plans"


@pytest.mark.skipif("avx2" not in supported_targets(), reason="the plans are kept for AVX2")
def test_they_are_as_kept(tmp_path):
    subprocess.run([sys.executable, ROOT / "tests/support/keep_plans.py", tmp_path], check=True)
    assert sorted(p.name for p in tmp_path.iterdir()) == sorted(p.name for p in KEPT.iterdir())
    for path in sorted(tmp_path.iterdir()):
        advice = f"{path.name} differs. If that is meant, run `python tests/support/keep_plans.py`"
        assert path.read_text() == (KEPT / path.name).read_text(), advice

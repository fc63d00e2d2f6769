"""What the benchmarks share with the tests."""

import sys

from settings import ROOT

sys.path.append(str(ROOT / "tests"))
import oracle
from growing_models import GROWING_MODELS
from helpers import resident_bytes

__all__ = ["GROWING_MODELS", "oracle", "resident_bytes"]

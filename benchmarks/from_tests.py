"""What the benchmarks share with the tests."""

import sys

from settings import ROOT

sys.path.append(str(ROOT / "tests/support"))
import native_hosts
import oracle
import pool_models
from growing_models import GROWING_MODELS
from helpers import resident_bytes
from internals import analyse, as_one_program
from large_models import LARGE_MODELS
from random_graphs.dice import Dice
from start_probe import measure_start

__all__ = [
    "GROWING_MODELS",
    "LARGE_MODELS",
    "Dice",
    "analyse",
    "as_one_program",
    "measure_start",
    "native_hosts",
    "oracle",
    "pool_models",
    "resident_bytes",
]

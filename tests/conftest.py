import os
import sys

import pytest

from starts import cache, passes  # noqa: F401

# Tests change the pass, and must not touch the user's cache. Those of the cache name a folder.
os.environ["ORT_RECURRENT_CACHE"] = "off"
# Importing OpenVINO's converter sends telemetry, and `import openvino` does without it if it must.
sys.modules["openvino.tools.ovc"] = None

# These files start processes, read large models or try many cases. `-m quick` runs all the others.
LONG = {
    "cli": "cli cli_check run",
    "compiler": "branches facts growth limits onnx_suite random_graphs resampling "
    "shared_cases slow streamable_windows whole_models whole_programs",
    "hosts": "audio_thread preload resolver ways_in",
    "kernels": "process targets",
    "planner": "executor plan_counts random_programs size_classes",
    "project": "benchmarks docs networks",
    "runtime": "cache find_state interrupted_loads like_stock load many_frames random_draws "
    "side_effects start_memory",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        is_long = (
            item.path.stem.removeprefix("test_") in LONG.get(item.path.parent.name, "").split()
        )
        if not is_long and not item.get_closest_marker("slow"):
            item.add_marker("quick")

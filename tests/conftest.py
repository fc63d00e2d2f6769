import os
import sys

from starts import cache, passes  # noqa: F401

# Tests change the pass, and must not touch the user's cache. Those of the cache name a folder.
os.environ["ORT_RECURRENT_CACHE"] = "off"
# Importing OpenVINO's converter sends telemetry, and `import openvino` does without it if it must.
sys.modules["openvino.tools.ovc"] = None

"""What serving some requests costs a fresh process, which imports no more than a user's would."""

import json
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort


def serve(
    way: str, model: Path, requests: Sequence[Mapping[str, np.ndarray]], threads: int, cache: Path
) -> dict[str, float]:
    """Return the seconds to `start`, the quickest request's `time`, and `peak` and `held` bytes.

    ``way`` is "ORT" or "ours".
    """
    command = [sys.executable, __file__, way, model, str(threads)]
    environment = os.environ | {"ORT_RECURRENT_CACHE": str(cache)}
    printed = subprocess.check_output(command, input=pickle.dumps(requests), env=environment)
    return json.loads(printed)


def _main(way: str, model: str, threads: str) -> None:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests/support"))
    from start_probe import status_bytes

    if way == "ours":
        import ort_recurrent

        ort_recurrent.patch()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = int(threads), 3
    start = time.perf_counter()
    session, times = ort.InferenceSession(model, options), []
    loading = time.perf_counter() - start
    for feeds in pickle.load(sys.stdin.buffer):
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(time.perf_counter() - start)
    memory = {"peak": status_bytes("VmHWM"), "held": status_bytes("VmRSS")}
    print(json.dumps({"start": loading, "time": min(times)} | memory))


if __name__ == "__main__":
    _main(*sys.argv[1:])

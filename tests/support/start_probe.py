"""What starting sessions costs a fresh process. The tests and the benchmarks both use this."""

import ctypes
import json
import os
import subprocess
import sys
import time


def measure_start(way, model, cache, sessions=1):
    """Return seconds and bytes. ``way`` is "stock", "class", "patch" or "enable"."""
    command = [sys.executable, __file__, way, model, str(sessions)]
    environment = os.environ | {"ORT_RECURRENT_CACHE": str(cache)}
    return json.loads(subprocess.check_output(command, env=environment))


def status_bytes(name):
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{name}:"))


def _held():
    ctypes.CDLL(None).malloc_trim(0)  # how much freed memory the heap keeps is a matter of chance
    return status_bytes("RssAnon")


def _main(way, model, sessions):
    import onnxruntime as ort

    def start():
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        if way == "enable":
            ort_recurrent.enable(options)
        kind = ort_recurrent.InferenceSession if way == "class" else ort.InferenceSession
        return kind(model, options)

    before, began = _held(), time.perf_counter()
    if way != "stock":
        import ort_recurrent
    figures = {"import": time.perf_counter() - began}
    if way == "patch":
        ort_recurrent.patch()
    held = [start()]
    figures |= {"time": time.perf_counter() - began, "peak": status_bytes("VmHWM")}
    figures["one"] = _held() - before
    held += [start() for _ in range(int(sessions) - 1)]
    figures["all"] = _held() - before
    kept = getattr(held[0], "_ort_recurrent", None)
    figures["is_rewritten"] = bool(kept and kept.running)
    print(json.dumps(figures))


if __name__ == "__main__":
    _main(*sys.argv[1:])

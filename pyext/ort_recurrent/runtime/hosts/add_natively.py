"""Has the native resolver add a model to the cache, and prints what became of it as JSON.

Usage: add_natively.py REWRITE_LIBRARY ORT_LIBRARY MODEL KIND WEIGHTS

It runs as a process of its own, and imports nothing of ours: a host's ORT may need a newer C++
library than the one that NumPy would load.
"""

import ctypes
import json
import os
import sys


def main(library: str, runtime: str, model: str, kind: str, weights: str) -> None:
    get_base = ctypes.CDLL(runtime).OrtGetApiBase
    get_base.restype = ctypes.c_void_p
    base = get_base()
    _, get_version = (ctypes.CFUNCTYPE(ctypes.c_char_p) * 2).from_address(base)
    add_to_cache = ctypes.CDLL(library).OrtRecurrentAddToCache
    add_to_cache.restype = ctypes.c_char_p
    is_fault = ctypes.c_bool()
    summary = add_to_cache(
        ctypes.c_void_p(base),
        os.fsencode(model),
        ctypes.c_bool(kind == "graph"),
        os.fsencode(sys.executable),
        weights.encode(),
        ctypes.byref(is_fault),
    )
    print(json.dumps([get_version().decode(), os.fsdecode(summary), is_fault.value]))


if __name__ == "__main__":
    main(*sys.argv[1:])

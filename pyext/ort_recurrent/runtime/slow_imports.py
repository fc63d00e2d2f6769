"""Importing `onnx` and the graph pass where no signal handler can cut that short.

It takes most of a first start. A package whose import is interrupted stays broken for the rest of
the process, for the program as for us.
"""

import importlib
import sys
import threading

from ort_recurrent.base.interrupts import ignoring

GRAPH_PASS = "ort_recurrent.transforms.for_session"


def import_whole(name: str) -> None:
    """Import a module on another thread. A handler's exception is raised once that has finished."""
    if name in sys.modules or threading.current_thread() is not threading.main_thread():
        return  # handlers run only on the main thread
    with ignoring(RuntimeError):  # no thread can start, so the caller's own import must do
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as pool:
            pool.submit(importlib.import_module, name).result()

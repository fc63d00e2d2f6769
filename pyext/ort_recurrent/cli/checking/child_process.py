"""Calls a function in a child process, because ORT's kernels abort on some valid models."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import TypeVar, cast

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.cli.terminal import error_text, silence_libraries

Result = TypeVar("Result")


class ChildError(Exception):
    """The function raised an error, or its process died."""


def call_in_child(function: Callable[..., Result], *arguments: object) -> Result:
    # -P keeps files in the current folder from being imported.
    command = [sys.executable, "-P", "-c", f"import {__name__} as child; child.answer_call()"]
    child = subprocess.run(command, input=pickle.dumps((function, arguments)), capture_output=True)
    if child.returncode != 0:
        last_words = " ".join(child.stderr.decode(errors="replace").split())[-300:]
        raise ChildError(f"it aborted the process (status {child.returncode}) {last_words}".strip())
    result, error = pickle.loads(child.stdout)
    if error is not None:
        raise ChildError(error)
    return cast(Result, result)


def answer_call() -> None:
    """Run in the child: read a call from standard input, and write its outcome to the output."""
    silence_libraries()
    function, arguments = pickle.load(sys.stdin.buffer)
    outcome: tuple[object, str | None]
    with os.fdopen(os.dup(sys.stdout.fileno()), "wb") as answer:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # an op's prints must not spoil it
        try:
            outcome = function(*arguments), None
        except Exception as error:  # ORT's errors have no narrower base
            reraise_interrupt(error)
            outcome = None, error_text(error)
        pickle.dump(outcome, answer)

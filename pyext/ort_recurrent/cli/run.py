"""Run a command, with the graph pass for every session that its Python processes create."""

import argparse
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from ort_recurrent.base.interrupts import reraise_interrupt
from ort_recurrent.base.messages import escaped
from ort_recurrent.runtime.sessions.selection import BYTES_PATH, anchored


def _weight_type(text: str) -> str:
    from ort_recurrent.base.precision import WEIGHT_TYPES  # NumPy is slow to import

    if text not in WEIGHT_TYPES:
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(WEIGHT_TYPES)}")
    return text


def _pattern(text: str) -> str:
    try:
        return anchored(text)  # here, since the command may change its folder
    except ValueError as error:
        reraise_interrupt(error)
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--weights", type=_weight_type, help="store the matrices in this type, as in optimize")
    add("--report", action="store_true", help="say what became of each model, on standard error")
    for option, effect in (("--only", "rewrite only"), ("--skip", "do not rewrite")):
        text = f"{effect} the models whose path, or {BYTES_PATH}, matches; may be repeated"
        add(option, type=_pattern, action="append", default=[], metavar="GLOB", help=text)
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND...")


def run(arguments: argparse.Namespace, *, owns_process: bool) -> int:
    """Run the command and return its exit status, unless it replaces this process."""
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        print("ort-recurrent: error: run needs a command, such as: python app.py", file=sys.stderr)
        return 2
    paths = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "ORT_RECURRENT_RUN_WEIGHTS": arguments.weights or "",
        "ORT_RECURRENT_RUN_REPORT": "1" if arguments.report else "",
        "ORT_RECURRENT_RUN_PATTERNS": json.dumps([arguments.only, arguments.skip]),
    }
    try:
        if owns_process and os.name == "posix":
            # Python ignores these, which the command would inherit.
            for number in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(command[0], command, environment)
        return _wait_for(subprocess.Popen(command, env=environment))
    except OSError as error:
        reraise_interrupt(error)
        problem = escaped(f"cannot run {command[0]!r}: {error.strerror}")
        print(f"ort-recurrent: error: {problem}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:
            continue  # the terminal sends it to the command too, which decides

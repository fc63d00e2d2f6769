"""Run a command, with the graph pass for every session that its processes create."""

import argparse
import json
import os
import signal
import subprocess
import sys
from functools import partial

from ort_recurrent.base.interrupts import ignoring, reraise_interrupt
from ort_recurrent.base.messages import escaped
from ort_recurrent.cli import reach
from ort_recurrent.runtime.sessions.selection import BYTES_PATH, anchored

_PASSED_ON = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"
_UNREACHED = (
    "ort-recurrent: no model was reached. Either the command loaded none, or it links ONNX Runtime "
    "statically, or it clears its environment"
)


def weight_type(text: str) -> str:
    """Check the value of `--weights`."""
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
    add("--weights", type=weight_type, help="store the matrices in this type, as in optimize")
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
    environment = os.environ | reach.for_python(os.environ) | reach.for_native_programs(os.environ)
    environment |= {
        "ORT_RECURRENT_RUN_WEIGHTS": arguments.weights or "",
        "ORT_RECURRENT_RUN_REPORT": "",
        "ORT_RECURRENT_RUN_PATTERNS": json.dumps([arguments.only, arguments.skip]),
    }
    may_replace = owns_process and os.name == "posix"
    try:
        if arguments.report:
            return _run_with_report(command, environment, may_replace)
        if may_replace:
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


def _run_with_report(command: list[str], environment: dict[str, str], stands_in: bool) -> int:
    """Wait for the command, to say if it reached no model. ``stands_in`` passes signals on."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="ort_recurrent.") as folder:
        mark = os.path.join(folder, "unreached")  # the first report removes it
        os.mkdir(mark)
        os.chmod(folder, 0o733)  # the command may become another user
        environment = environment | {"ORT_RECURRENT_RUN_REPORT": mark}
        restore = None
        if stands_in:  # with this signal ignored, the command's status would be lost
            inherited = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            restore = partial(signal.signal, signal.SIGCHLD, inherited)
        process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore)
        for name in _PASSED_ON if stands_in else ():
            signal.signal(signal.Signals[name], lambda number, _: _pass_on(number, process))
        status = _wait_for(process)
        if os.path.isdir(mark) and sys.stderr:
            print(_UNREACHED, file=sys.stderr)
    if stands_in and status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def _pass_on(number: int, process: subprocess.Popen[bytes]) -> None:
    with ignoring(OSError):
        # A terminal has sent these to the command too.
        if number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(2) == os.getpgrp():
            return
    process.send_signal(number)


def _wait_for(process: subprocess.Popen[bytes]) -> int:
    while True:
        try:
            return process.wait()
        except KeyboardInterrupt:
            continue  # the terminal sends it to the command too, which decides

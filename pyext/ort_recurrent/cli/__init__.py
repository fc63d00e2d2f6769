"""Parses the arguments of the command `ort-recurrent`, and runs the subcommand."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from ort_recurrent.cli import cache, run


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, but got {text!r}")
    return name, int(size)


def _state_pair(text: str) -> tuple[str, str]:
    output, _, name = text.rpartition("=")
    if not output or not name:
        raise argparse.ArgumentTypeError(f"expected OUTPUT=INPUT, but got {text!r}")
    return output, name


def _time_axis(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition(":")
    if not name or not axis.removeprefix("-").isdecimal():
        raise argparse.ArgumentTypeError(f"expected INPUT:AXIS, but got {text!r}")
    return name, int(axis)


def _transform(text: str) -> tuple[str, int, int]:
    from ort_recurrent.cli.optimize import WINDOWS

    match text.split(":"):
        case [window, size, hop] if window in WINDOWS and size.isdecimal() and hop.isdecimal():
            return window, int(size), int(hop)
    names = ", ".join(WINDOWS)
    raise argparse.ArgumentTypeError(
        f"expected WINDOW:SIZE:HOP with one of {names}, but got {text!r}"
    )


def _amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up, but got {text!r}")
    return float(text)


def _count(text: str) -> int:
    _amount(text)
    return int(text)


def _parser() -> argparse.ArgumentParser:
    import importlib.metadata

    from ort_recurrent.base.precision import WEIGHT_TYPES
    from ort_recurrent.cli import bench, inspect, optimize
    from ort_recurrent.cli.auto_weights import AUTO

    parser = argparse.ArgumentParser(
        prog="ort-recurrent", description="Faster recurrent networks for ONNX Runtime."
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("ort-recurrent")
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help=run.__doc__)  # for the list alone; see `main`
    command = commands.add_parser("cache", help=cache.__doc__, description=cache.__doc__)
    command.set_defaults(run=cache.run)
    cache.add_arguments(command)
    parsers = {}
    for module in (inspect, optimize, bench):
        name = module.__name__.rpartition(".")[2]
        command = parsers[module] = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__
        )
        command.set_defaults(run=module.run)
        command.add_argument("model", type=Path, metavar="MODEL")
        command.add_argument("--json", action="store_true", help="print JSON instead of tables")
    add = parsers[inspect].add_argument
    add("--program", action="store_true", help="print every program")
    add("--plan", action="store_true", help="run the model once, and print every plan")
    add("--each-pass", action="store_true", help="likewise, after each pass of the planner")
    for command in parsers.values():
        add = command.add_argument
        add("--inputs", type=Path, metavar="FILE.npz", help="inputs by name; others are generated")
        add(
            "--dim",
            type=_dimension,
            action="append",
            default=[],
            metavar="NAME=SIZE",
            help="a free axis of the generated inputs, by its name or as INPUT:AXIS",
        )
    for command in (parsers[inspect], parsers[bench]):
        threads_help = "ORT's intra-op threads; 0 for all (default 1)"
        command.add_argument("--threads", type=_count, default=1, help=threads_help)
    for command in (parsers[optimize], parsers[bench]):
        add = command.add_argument
        add(
            "--state",
            type=_state_pair,
            action="append",
            default=[],
            metavar="OUTPUT=INPUT",
            help="carry this output to this input from frame to frame",
        )
        types = (*WEIGHT_TYPES, AUTO) if command is parsers[optimize] else WEIGHT_TYPES
        add("--weights", choices=types, help="store the matrices in this type")
        add(
            "--keep-float",
            action="append",
            default=[],
            metavar="NODE",
            help="leave this node out of --weights",
        )
    add = parsers[optimize].add_argument
    add("-o", "--output", type=Path, required=True, metavar="OUT")
    add(
        "--tolerance", type=_amount, help="the largest error to accept; the default suits --weights"
    )
    add("--streamable", action="store_true", help="expose the hidden state, to run in chunks")
    add(
        "--time",
        type=_time_axis,
        action="append",
        default=[],
        metavar="INPUT:AXIS",
        help="as --streamable, with time on this axis, which may be fixed",
    )
    add(
        "--stft",
        type=_transform,
        metavar="WINDOW:SIZE:HOP",
        help="wrap a per-frame model on spectra in one on samples, as in sqrt-hann:512:256",
    )
    add("--over", choices=("streams", "frames"), help="run many of these in one call")
    add(
        "--shared",
        action="append",
        default=[],
        metavar="INPUT",
        help="with --over, this input is the same for all",
    )
    add("--no-check", action="store_true", help="write the model without running it")
    add = parsers[bench].add_argument
    add("--seconds", type=_amount, default=1.0, help="to time each side for (default 1)")
    add("--streams", type=_count, metavar="N", help="also time a StreamPool of N callers")
    add("--frames", type=_count, metavar="N", help="also time Stream.run on N frames")
    add("--frame-ms", type=_amount, help="a frame's duration, to count real-time streams")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if arguments is None else list(arguments)
    if words[:1] == ["run"]:
        # The other commands take a second to import, for which the user's program must not wait.
        parser = argparse.ArgumentParser(prog="ort-recurrent run", description=run.__doc__)
        run.add_arguments(parser)
        return run.run(parser.parse_args(words[1:]), owns_process=arguments is None)
    from ort_recurrent.base.interrupts import reraise_interrupt
    from ort_recurrent.cli.terminal import error_text, plain, silence_libraries

    parsed = _parser().parse_args(words)
    silence_libraries()
    try:
        parsed.run(parsed)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # ORT's errors have no narrower base
        reraise_interrupt(error)
        print(f"ort-recurrent: error: {plain(error_text(error))}", file=sys.stderr)
        return 1
    return 0

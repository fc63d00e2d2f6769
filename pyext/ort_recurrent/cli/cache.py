"""Show the cache of rewritten models, add to it, or clear it."""

import argparse
import json
from pathlib import Path

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.cli.run import weight_type
from ort_recurrent.runtime.cache import folder as cache_folder

_HOSTS = {None: "Python", "model": "run", "graph": "option"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("show", "add", "clear"), default="show")
    add("models", nargs="*", type=Path, metavar="MODEL", help="those to add")
    add("--weights", type=weight_type, help="add them for hosts that ask for this type")
    add(
        "--ort",
        type=Path,
        action="append",
        default=[],
        metavar="LIBRARY",
        help="add them for the session option in this libonnxruntime, and not in Python's",
    )
    add("--clear", action="store_true", help="the same as clear")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "add":
        _add(arguments)
    elif arguments.models or arguments.weights or arguments.ort:
        raise ValueError("models, --weights and --ort go only with `cache add`")
    else:
        _show(arguments)


def _why_no_folder() -> str:
    why = "is off, by" if cache_folder.is_off() else "has no folder: name one in"
    return f"cache {why} {cache_folder.VARIABLE}"


def _add(arguments: argparse.Namespace) -> None:
    from ort_recurrent.cli.terminal import say
    from ort_recurrent.runtime.cache.rewrites import Obstacle, files_of
    from ort_recurrent.runtime.hosts.adding import add

    if not arguments.models or arguments.clear or arguments.json:
        raise ValueError("`cache add` takes one or more models, and neither --clear nor --json")
    if (folder := cache_folder.cache_folder()) is None:
        raise ValueError(f"the {_why_no_folder()}")
    for model in arguments.models:
        try:
            for added in add(model, arguments.weights, arguments.ort):
                if added.is_fault:
                    raise Obstacle(f"for {added.host}, it is {added.summary}")
                say(f"{model}, for {added.host}: {added.summary}")
        except Obstacle as obstacle:
            raise ValueError(f"{model} was not added: {obstacle}") from None
        if closed := [
            path for path in (*files_of(model), folder) if not cache_folder.is_public(path)
        ]:
            say(f"Other users will not find it, since they cannot read {closed[0]}.")


def _show(arguments: argparse.Namespace) -> None:
    from ort_recurrent.cli.terminal import print_table, say
    from ort_recurrent.runtime.cache.entries import read_record
    from ort_recurrent.runtime.sessions.status import Status

    folder = cache_folder.cache_folder()
    if folder and (arguments.clear or arguments.action == "clear"):
        cache_folder.trim(folder, 0)
        if cache_folder.list_entries(folder):
            raise OSError(f"some entries in {folder} could not be removed")
    entries = cache_folder.list_entries(folder) if folder else []
    models = []
    for entry in entries:
        with ignoring(OSError, ValueError):  # unfinished or damaged
            record, files = read_record(entry.path)
            if "name" in record:
                outcome = Status("rewritten" if files else "no gain", record["reason"]).summary
                host = _HOSTS[record.get("host")]
                models.append(
                    {"model": record["name"], "for": host, "bytes": entry.size, "outcome": outcome}
                )

    total, limit = sum(entry.size for entry in entries), cache_folder.MAX_BYTES
    if arguments.json:
        report = {"folder": folder and str(folder), "bytes": total, "limit": limit}
        print(json.dumps(report | {"models": models}, indent=2))
    elif folder is None:
        say(f"The {_why_no_folder()}.")
    else:
        say(f"{folder}: {len(models)} model(s), {total / 2**20:.1f} of {limit >> 20} MiB")
        if models:
            rows = (
                [m["model"], m["for"], f"{m['bytes'] / 2**20:.1f}", m["outcome"]] for m in models
            )
            print_table(["model", "for", "MiB", "outcome"], rows)

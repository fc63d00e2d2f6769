"""Show the cache of rewritten models, or clear it."""

import argparse
import json

from ort_recurrent.base.interrupts import ignoring
from ort_recurrent.runtime.cache import folder as cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("show", "clear"), default="show")
    add("--clear", action="store_true", help="the same as clear")
    add("--json", action="store_true", help="print JSON instead of a table")


def run(arguments: argparse.Namespace) -> None:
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
                models.append({"model": record["name"], "bytes": entry.size, "outcome": outcome})

    total, limit = sum(entry.size for entry in entries), cache_folder.MAX_BYTES
    if arguments.json:
        report = {"folder": folder and str(folder), "bytes": total, "limit": limit}
        print(json.dumps(report | {"models": models}, indent=2))
    elif folder is None:
        why = "is off, by" if cache_folder.is_off() else "has no folder: name one in"
        say(f"The cache {why} {cache_folder.VARIABLE}.")
    else:
        say(f"{folder}: {len(models)} model(s), {total / 2**20:.1f} of {limit >> 20} MiB")
        if models:
            rows = ([m["model"], f"{m['bytes'] / 2**20:.1f}", m["outcome"]] for m in models)
            print_table(["model", "MiB", "outcome"], rows)

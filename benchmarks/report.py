"""Figures as Markdown, and their places in the docs.

A page marks a place with `<!-- figures: NAME -->` and `<!-- end -->`. A benchmark returns the text
for each of its places, by name.
"""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

import ort_recurrent

Figures = dict[str, str]
PACKAGES = {"ORT": "onnxruntime", "OpenVINO": "openvino", "MNN": "MNN", "PyTorch": "torch"}


class WrongAnswers(Exception):
    """Fails the run, but the figures stand, since they show which answers were wrong."""

    def __init__(self, message: str, figures: Figures) -> None:
        super().__init__(message)
        self.figures = figures


class Table:
    """Prints each row as it comes, since a benchmark can take a minute."""

    def __init__(self, title: str, *columns: str) -> None:
        self._lines: list[str] = [f"{title}:", ""]
        print(f"\n{title}:\n")
        self.add(*columns)
        self.add("---", *["--:"] * (len(columns) - 1))

    def add(self, *cells: object) -> None:
        self._lines.append("| " + " | ".join(str(cell) for cell in cells) + " |")
        print(self._lines[-1], flush=True)

    def note(self, text: str) -> None:
        self._lines += ["", text]
        print(f"\n{text}", flush=True)

    def __str__(self) -> str:
        return "\n".join(self._lines)


def micros(seconds: float) -> str:
    return f"{seconds * 1e6:,.{1 if seconds < 1e-4 else 0}f}"


def summary(ratios: Sequence[float]) -> str:
    return f"geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}"


def on_threads(threads: int) -> str:
    return "on one thread" if threads == 1 else f"on {threads} threads"


def processor() -> str:
    """Return the CPU's name, with its family and model: a virtual machine's name covers several."""
    fields = dict(re.findall(r"^(\w[\w ]*\w)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    if "cpu family" not in fields:
        return fields.get("model name", platform.machine())
    return f"{fields['model name']}, family {fields['cpu family']} model {fields['model']}"


def section(benchmark: str, tables: Iterable[object], peers: Iterable[str] = ()) -> str:
    """Return the tables under the command, the hardware and the versions that made them."""
    versions = ", ".join(f"{name} {metadata.version(PACKAGES[name])}" for name in ("ORT", *peers))
    hardware = f"{processor()} ({os.cpu_count()} cores, `{ort_recurrent.cpu_target()}`)"
    caption = f"`python benchmarks/run.py {benchmark}`, on {hardware}, with {versions}."
    return "\n\n".join(["", caption, *map(str, tables), ""])


def headline(*ratios: Sequence[float]) -> str:
    """Return the last two cells of a row of the README's table."""
    means = " and ".join(f"{geometric_mean(each):.1f}×" for each in ratios)  # noqa: RUF001
    return f"{means} | {processor()}"


def write(figures: Figures, root: Path) -> None:
    paths = [root / "README.md", *root.glob("docs/*.md")]
    before = {path: path.read_text(encoding="utf-8") for path in paths}
    after = dict(before)
    for name, text in figures.items():
        start, end = f"<!-- figures: {name} -->", "<!-- end -->"
        places = [path for path in paths if start in after[path]]
        if len(places) != 1:
            raise SystemExit(f"{start} must be on one page of {root}, but is on {len(places)}")
        head, _, rest = after[places[0]].partition(start)
        old, found, tail = rest.partition(end)
        if not found or "<!-- figures:" in old:
            raise SystemExit(f"{start} in {places[0]} has no {end}")
        after[places[0]] = head + start + text + end + tail
    for path in paths:
        if after[path] != before[path]:
            path.write_text(after[path], encoding="utf-8")

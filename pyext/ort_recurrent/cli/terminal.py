"""Prints text, tables and reports. Text from a model is escaped, so it cannot act as markup."""

import json
import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import onnxruntime as ort
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ort_recurrent.base.messages import escaped
from ort_recurrent.compiler.editing.report import Decision


def plain(text: str) -> str:
    """Escape whatever a terminal would act on, or could not encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text).encode(encoding, "backslashreplace").decode(encoding)


def silence_libraries() -> None:
    ort.set_default_logger_severity(4)  # errors reach us as exceptions
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # a damaged model gets one line


def error_text(error: Exception) -> str:
    return " ".join(str(error).split()) or repr(error)


def say(text: str) -> None:
    print(plain(text))


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    return ", ".join(f"{name} {shape}" for name, shape in shapes.items())


def working(what: str) -> AbstractContextManager[object]:
    """Show a spinner on a terminal's standard error."""
    return Console(stderr=True).status(Text(plain(what)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    # Lines that go to a file or a pipe are not folded, so that they can be searched.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_json(report: Mapping[str, Any]) -> None:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in report.items()
    }
    print(json.dumps(finite, indent=2))


def print_decisions(decisions: Sequence[Decision]) -> None:
    if not decisions:
        say("The model has no recurrent node or loop left to rewrite.")
        return
    print_table(
        ["node", "op", "sizes", "outcome"],
        (
            [
                each.node,
                each.op,
                " ".join(
                    f"{name}={'?' if size is None else size}" for name, size in each.sizes.items()
                ),
                f"becomes {each.becomes}" if each.becomes else f"stays: {each.reason}",
            ]
            for each in decisions
        ),
    )

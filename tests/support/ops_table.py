"""The docs' table of the ops that compile, from their records. Run this file to write it."""

from collections import defaultdict

from helpers import ROOT
from ort_recurrent.base.signatures import DOMAIN
from ort_recurrent.compiler.ops.table import RECORDS, has_lowering

PAGE = ROOT / "docs/compiled-ops.md"
HEADER = "| Family | Ops | Notes and limits |\n"


def current_page():
    groups = defaultdict(list)
    for name, record in RECORDS.items():
        if has_lowering(record):
            family = record.__module__.rpartition(".")[2]
            groups[family, record.limits].append(name.removeprefix(f"{DOMAIN}."))
    rows = [
        f"| {family} | {', '.join(sorted(names))} | {limits} |\n"
        for (family, limits), names in sorted(groups.items())
    ]
    introduction, _, _ = PAGE.read_text().partition(HEADER)
    return "".join([introduction, HEADER, "| --- | --- | --- |\n", *rows])


if __name__ == "__main__":
    PAGE.write_text(current_page())

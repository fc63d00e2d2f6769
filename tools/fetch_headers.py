"""Fetch the pinned ONNX Runtime, Highway, Xbyak and JSON headers from conda-forge.

They are the same on every platform, so the Linux packages serve all.
"""

import argparse
import asyncio
import shutil
import tempfile
from pathlib import Path

import rattler

PINNED = ("onnxruntime-cpp ==1.26.0", "libhwy ==1.4.0", "xbyak ==7.37", "nlohmann_json ==3.12.0")
# Each folder that we make, and where its package has it.
FOLDERS = {
    "onnxruntime": "include/onnxruntime/core/session",
    "hwy": "include/hwy",
    "xbyak": "include/xbyak",
    "nlohmann": "include/nlohmann",
}
# conda-forge's ONNX Runtime is built for a newer C++ library than many systems have.
CPP_RUNTIME = ("libstdcxx >=14", "libgcc >=14")


async def install(prefix: Path, specs: tuple[str, ...] = PINNED) -> None:
    """Unpack packages, without their dependencies, into ``prefix``."""
    records = []
    for spec in specs:
        found = await rattler.Gateway().query(
            ["conda-forge"], ["linux-64"], [spec], recursive=False
        )
        builds = [record for channel in found for record in channel]
        if not builds:
            raise SystemExit(f"conda-forge has no {spec}")
        records.append(min(builds, key=lambda record: record.size or 0))
    await rattler.install(
        records, prefix, platform=rattler.Platform("linux-64"), show_progress=False
    )


def fetch_headers(destination: Path) -> None:
    """Put in ``destination`` those of the folders that it lacks."""
    missing = [name for name in FOLDERS if not (destination / name).exists()]
    if not missing:
        return
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as folder:
        prefix = Path(folder, "prefix")
        asyncio.run(install(prefix))
        for name in missing:
            # A folder appears whole or not at all, even if the fetch is interrupted.
            staged = shutil.copytree(prefix / FOLDERS[name], Path(folder, name))
            staged.rename(destination / name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("destination", type=Path)
    parser.add_argument(
        "--libraries", action="store_true", help="keep the whole packages, for a C host"
    )
    arguments = parser.parse_args()
    if arguments.libraries:
        asyncio.run(install(arguments.destination, PINNED + CPP_RUNTIME))
    else:
        fetch_headers(arguments.destination)

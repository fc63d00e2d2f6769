"""Drives CMake for setuptools. The package's metadata is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.sdist import sdist

ROOT = Path(__file__).parent.resolve()


def split_arguments(text: str) -> list[str]:
    """Split at spaces outside quotes. Backslashes stay, since Windows paths are made of them."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    words.escape = ""
    words.commenters = ""
    return list(words)


class BuildWithCMake(build_ext):
    """Builds the binaries and puts them in the package."""

    def run(self) -> None:
        build = Path(self.build_temp).resolve()
        package = Path(self.get_ext_fullpath("ort_recurrent._core")).parent.resolve()
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
        # The objects are kept between builds, but not the settings: pip's tools move each time.
        (build / "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *("-G", "Ninja", "-S", str(ROOT), "-B", str(build)),
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DORT_RECURRENT_EDITABLE={'ON' if self.inplace else 'OFF'}",
            *split_arguments(os.environ.get("CMAKE_ARGS", "")),
        ]
        for arguments in (
            configure,
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--strip", "--prefix", str(package)],
        ):
            subprocess.run(["cmake", *arguments], check=True)


class SdistWithHeaders(sdist):
    """Adds the fetched headers, so that the sdist builds with PyPI alone."""

    def run(self) -> None:
        script, headers = ROOT / "tools/fetch_headers.py", ROOT / "third_party/include"
        subprocess.run([sys.executable, script, headers], check=True)
        super().run()


setup(
    ext_modules=[Extension("ort_recurrent._core", sources=[])],
    cmdclass={"build_ext": BuildWithCMake, "sdist": SdistWithHeaders},
)

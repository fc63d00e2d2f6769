"""What setup.py passes to CMake."""

import runpy
import subprocess
import sys
from unittest import mock

import pytest

from helpers import ROOT


def test_cmake_args_keep_their_backslashes(monkeypatch, tmp_path):
    setuptools = pytest.importorskip("setuptools")
    monkeypatch.setitem(sys.modules, "pybind11", mock.Mock())
    monkeypatch.setattr(setuptools, "setup", mock.Mock())
    monkeypatch.setattr(subprocess, "run", mock.Mock())
    monkeypatch.setenv(
        "CMAKE_ARGS", r"""-DA=C:\ort\include -DB="C:\my files\" '-DC=\\a b' -DD=#1"""
    )
    command = mock.Mock(build_temp=tmp_path, get_ext_fullpath=lambda name: tmp_path / name)
    runpy.run_path(str(ROOT / "setup.py"))["BuildWithCMake"].run(command)
    configure = subprocess.run.call_args_list[0].args[0]
    assert configure[-4:] == [r"-DA=C:\ort\include", "-DB=C:\\my files\\", r"-DC=\\a b", "-DD=#1"]

"""A copy of the package that a test may edit, and Python that imports it."""

import os
import shutil
import sys
from pathlib import Path

import nanobind

from partywall.engine import _native
from tests.support.engine import ROOT
from tests.support.native import cmake


class SourceCopy:
    def __init__(self, folder):
        self._folder = folder
        self.package = folder / "src/partywall"
        # With their times, so that the compiled files are still valid.
        shutil.copytree(ROOT / "src", folder / "src")
        shutil.copy(_native.__file__, self.package / "engine")
        # -S leaves out the editable install's import hook, which would find the original.
        self.python = [sys.executable, "-SB"]
        self.env = {"PYTHONPATH": os.pathsep.join([str(folder / "src"), *sys.path])}

    def build(self):
        """Unoptimised, which compiles several times faster and gives the same bits.

        The lab's module is left out, since no test of a copy plants its fault.
        """
        build = self._folder / "build"
        if not build.exists():
            shutil.copy(ROOT / "CMakeLists.txt", self._folder)
            settings = ["-DSKBUILD=1", f"-Dnanobind_DIR={nanobind.cmake_dir()}"]
            settings += [f"-DPython_EXECUTABLE={sys.executable}", "-DCMAKE_BUILD_TYPE=Plain"]
            cmake("-S", self._folder, "-B", build, *settings)
        cmake("--build", build, "--target", "_native", "--parallel", os.cpu_count())
        # Installing passes over a file whose time is within a second of the last one's.
        (self.package / "engine" / Path(_native.__file__).name).unlink()
        cmake("--install", build, "--component", "engine", "--prefix", self._folder / "src")

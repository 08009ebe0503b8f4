"""Hatchling's build hook: it compiles the CPU kernels into a wheel or an editable install."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatchling loads this file by its path, so its neighbour can't be imported by name.
        builder = runpy.run_path(str(Path(self.root, "kernels", "build.py")))
        if error := builder["build_in_place"]():
            self.app.display_warning(error)
        if Path(self.root, builder["IN_PACKAGE"]).exists() and version != "editable":
            build_data["artifacts"].append(builder["IN_PACKAGE"])
            build_data["pure_python"] = False
            # The library is loaded with ctypes, so it suits any version of Python.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"py3-none-{system}"

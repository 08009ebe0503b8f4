"""Hatchling's build hook: it compiles the CPU kernels into a wheel or an editable install."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Hatchling loads this file by its path, so its neighbour can't be imported by name.
        builder = runpy.run_path(str(Path(self.root, "kernels", "build.py")))
        # A wheel's library is built outside the source tree, which may be read-only.
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        library = Path(self.root if editable else self._scratch.name, builder["IN_PACKAGE"])
        if warning := builder["try_build"](library):
            self.app.display_warning(warning)
        if library.exists() and not editable:
            build_data["force_include"][str(library)] = builder["IN_PACKAGE"]
            build_data["pure_python"] = False
            # The library is loaded with ctypes, so it suits any version of Python.
            system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["tag"] = f"py3-none-{system}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()

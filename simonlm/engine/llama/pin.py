"""The pinned llama.cpp, as `pyproject.toml` names it.

The installer imports this module before any package is installed.
"""

import tomllib
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
# The file is inside the package in a wheel, and beside the package in a checkout.
_FILE = next(p for d in (_PACKAGE, _PACKAGE.parent) if (p := d / "pyproject.toml").exists())
_PYPROJECT = tomllib.loads(_FILE.read_text(encoding="utf-8"))
_PIN = _PYPROJECT["tool"]["llama-cpp"]

REQUIREMENT: str = next(
    each for each in _PYPROJECT["project"]["dependencies"] if each.startswith("llama-cpp-python==")
)
BINDING_VERSION = REQUIREMENT.partition("==")[2]
BINDING_SHA256: str = _PIN["binding-sha256"]
COMMIT: str = _PIN["commit"]
RELEASE: str = _PIN["release"]
RELEASE_SHA256: dict[str, str] = _PIN["release-sha256"]

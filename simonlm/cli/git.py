"""Asking git about a repository that may be a stranger's, without running any of its code."""

import os
import subprocess
from pathlib import Path

from simonlm.userfiles import exists

# A repository's configuration can name programs: a file monitor, hooks, and a transport that
# fetches missing objects. These switches overrule it.
SAFE_OPTIONS = ("--no-pager", "-c", "core.fsmonitor=", "-c", f"core.hooksPath={os.devnull}")
SAFE_VARIABLES = {"GIT_OPTIONAL_LOCKS": "0", "GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "none"}
SECONDS = 10


def is_tracked(path: Path) -> bool:
    """Whether git tracks `path` or what it links to. In a repository that git can't read, yes."""
    return any(map(_is_tracked, {path.parent.resolve() / path.name, path.resolve()}))


def _is_tracked(path: Path) -> bool:
    # Git's own search would also accept a bare repository that was committed inside a clone.
    top = next((folder for folder in path.parents if exists(folder / ".git")), None)
    if top is None:
        return False
    # Without `icase`, a tracked Models.toml would pass as untracked on macOS.
    pathspec = f":(literal,icase){path.relative_to(top)}"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("GIT_")}
    try:
        listing = subprocess.run(
            ["git", *SAFE_OPTIONS, "--work-tree=.", "ls-files", "--", pathspec],
            cwd=top,
            env=inherited | SAFE_VARIABLES,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return True
    return bool(listing.stdout)

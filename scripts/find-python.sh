#!/bin/sh
# Prints the path of a Python that can install SimonLM: 3.11 or newer, and able to make a venv.
# An argument names the only one to try.

is_usable() {
    "$1" -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2> /dev/null
}

if [ -n "${1:-}" ]; then
    set -- "$1"
else
    # The last four are where Homebrew, pyenv and uv keep Pythons that may not be on the PATH.
    set -- .venv/bin/python python3 python3.14 python3.13 python3.12 python3.11 python \
        /opt/homebrew/bin/python3 /usr/local/bin/python3 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/*/bin/python3 \
        "${XDG_DATA_HOME:-$HOME/.local/share}"/uv/python/*/bin/python3
fi
for python in "$@"; do
    if is_usable "$python"; then
        command -v "$python"
        exit
    fi
done

# Debian and Ubuntu ship venv apart from Python. But their package only helps a Python that is new
# enough: on Ubuntu 22.04, python3-venv is for 3.10.
advice="Install one with uv (uv python install 3.13) or Homebrew (brew install python)"
new_enough='import sys; v = sys.version_info; v < (3, 11) or print("python%d.%d" % v[:2])'
for python in "$@"; do
    if name=$("$python" -c "$new_enough" 2> /dev/null) && [ -n "$name" ]; then
        advice="Install the module for $name (apt install $name-venv)"
        break
    fi
done
echo "error: SimonLM needs Python 3.11 or newer, with its venv module. $advice," \
    "or name another: make run PYTHON=/path" >&2
exit 1

#!/bin/sh
# The build stage of an image, in a clean Debian or Ubuntu root.
#   container-build.sh llama cpu|cuda    builds llama.cpp into /wheels
#   container-build.sh install           installs it and the project, from here, into /opt/simonlm
set -eu

if [ "$1" = install ]; then
    python3 -m venv --without-pip /opt/simonlm
    /opt/builder/bin/pip --python /opt/simonlm/bin/python install --no-cache-dir /wheels/*.whl .
    exit
fi

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    build-essential ca-certificates python3-venv
python3 -m venv /opt/builder
/opt/builder/bin/pip install --upgrade pip
CMAKE_ARGS=$(sh "$(dirname "$0")/cmake-args.sh" "$2")
CMAKE_BUILD_PARALLEL_LEVEL=$(nproc)
export CMAKE_ARGS CMAKE_BUILD_PARALLEL_LEVEL
/opt/builder/bin/pip wheel --no-cache-dir --no-deps --no-binary llama-cpp-python -w /wheels \
    "$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)"

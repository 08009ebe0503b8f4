#!/bin/sh
# The last stage of an image. Adds Python, OpenMP, a user and its /data folder, but no compiler.
set -eu

apt-get update
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    ca-certificates libgomp1 python3
rm -rf /var/lib/apt/lists/*
useradd --uid 10001 --home-dir /data --no-create-home simonlm
install -d -o simonlm -g simonlm /data

"""Runs Dockerfile.cpu's instructions without Docker, in clean Debian chroots. It needs root."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from scripts.install import ROOT
from tests.support.server import Server, free_port

# The chroot needs these files of the host's to reach the package indexes.
NETWORK_FILES = [
    "etc/resolv.conf",
    "etc/hosts",
    "etc/pip.conf",
    "etc/apt/apt.conf.d",
    "usr/local/share/ca-certificates",
]
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def instructions(name):
    text = (ROOT / name).read_text().replace("\\\n", " ")
    return [tuple(line.split(maxsplit=1)) for line in text.splitlines() if line.strip()]


def copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-aT", source, target], check=True)


def test_the_two_images_differ_only_in_their_bases_and_the_gpu():
    def shared_steps(name):
        steps = (step for step in instructions(name) if step[0] not in ("FROM", "ARG"))
        return [
            (verb, re.sub(r" (cpu|cuda)$|\s+SIMONLM_REQUIRE_GPU=1", "", rest))
            for verb, rest in steps
        ]

    assert shared_steps("Dockerfile.cpu") == shared_steps("Dockerfile.cuda")


@pytest.fixture
def image(tmp_path):
    clean, stages, settings = tmp_path / "clean", [], {"ENV": {}}
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", clean], check=True)
    for path in NETWORK_FILES:
        if Path("/", path).exists():
            copy(Path("/", path).resolve(), clean / path)
    pip_variables = {
        k: v
        for k, v in os.environ.items()
        if re.search(r"(?i)^pip_(index|cert|trusted)|_proxy$", k)
    }
    for verb, rest in instructions("Dockerfile.cpu"):
        if verb == "FROM":
            copy(clean, root := tmp_path / f"stage-{len(stages)}")
            stages.append(root)
            settings["WORKDIR"] = "/"
        elif verb == "COPY":
            *sources, target = rest.split()
            origin = stages[0] if sources[0].startswith("--from") else ROOT
            place = root / os.path.join(settings["WORKDIR"], target).lstrip("/")  # noqa: PTH118
            for source in (origin / s.lstrip("/") for s in sources if not s.startswith("--")):
                copy(source, place / source.name if source.is_file() else place)
        elif verb == "RUN":
            script = f"cd {settings['WORKDIR']} && {rest}"
            subprocess.run(
                [shutil.which("chroot"), root, "sh", "-c", script],
                env=pip_variables | {"PATH": PATH},
                check=True,
            )
        elif verb == "ENV":
            settings["ENV"] |= dict(
                pair.replace("$PATH", PATH).split("=") for pair in shlex.split(rest)
            )
        else:
            settings[verb] = rest
    return root, settings


@pytest.mark.container
@pytest.mark.timeout(3600)
def test_the_cpu_image_serves_without_root_or_a_compiler_and_stops_cleanly(
    image, smollm2, tmp_path
):
    root, settings = image
    shutil.copy(smollm2, root / "data/model.gguf")
    assert not [*root.glob("usr/bin/gcc*"), *root.glob("usr/bin/cc")]
    (libraries,) = root.glob("opt/simonlm/lib/*/site-packages/llama_cpp/lib")
    for name, registers in {
        "libggml-base": set(),
        "libggml-cpu-x64": set(),
        "libggml-cpu-haswell": {"%ymm"},
        "libggml-cpu-zen4": {"%ymm", "%zmm"},
    }.items():
        code = subprocess.check_output(["objdump", "-d", libraries / f"{name}.so"], text=True)
        assert set(re.findall("%[yz]mm", code)) == registers

    port = free_port()
    variables = settings["ENV"] | {
        "PORT": port,
        "SIMONLM_HOST": "127.0.0.1",
        "MODEL_FILE": "/data/model.gguf",
    }
    inside = [
        "chroot",
        f"--userspec={settings['USER']}",
        root,
        "env",
        "-i",
        "-C",
        settings["WORKDIR"],
    ]
    inside += [f"{name}={value}" for name, value in variables.items()]
    check = [*inside, *json.loads(settings["HEALTHCHECK"].partition("CMD")[2])]
    assert subprocess.run(check, capture_output=True).returncode == 1
    own_mounts = ["unshare", "--mount", f"--mount-proc={root}/proc"]
    command = [
        *own_mounts,
        *inside,
        *json.loads(settings["ENTRYPOINT"]),
        *json.loads(settings["CMD"]),
    ]
    with Server(tmp_path, command=command).ready() as server:
        assert "Paris" in server.text("What is the capital of France?")
        assert "ggml's slower CPU kernels" not in server.log and " kernels, n_ctx" in server.log
        assert psutil.Process(server.process.pid).uids().effective != 0
        assert subprocess.run(check).returncode == 0
    assert server.process.returncode == 0

"""`simonlm doctor`: what this machine and its settings can do, and how to mend the rest."""

import ctypes.util
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Literal

from simonlm.api.guards import check_exposure
from simonlm.api.server import listen
from simonlm.catalogue.catalogue import Catalogue
from simonlm.catalogue.progress import size_text
from simonlm.cli.running import base_url, served_models
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.library import CUDA_LIBRARIES, binding, preload_cuda
from simonlm.errors import SimonError
from simonlm.settings import Settings, variable

GB = 10**9
SECRET = ("api_key", "hf_token", "searxng_url")


@dataclass(frozen=True)
class Finding:
    check: str
    detail: str
    status: Literal["ok", "warning", "problem"] = "ok"
    fix: str = ""


def examine() -> list[Finding]:
    findings = [f for check in (_build, _devices, _cuda, _memory) for f in _attempt(check)]
    try:
        settings = Settings.load()
    except SimonError as error:
        return [*findings, _problem("settings", error)]
    checks = (_settings, _models, _disk, _server)
    return findings + [f for check in checks for f in _attempt(check, settings)]


def _attempt(check: Callable[..., Iterator[Finding]], *arguments: Settings) -> Iterator[Finding]:
    try:
        yield from check(*arguments)
    except SimonError as error:
        yield _problem(check.__name__.lstrip("_"), error)


def _problem(check: str, error: SimonError) -> Finding:
    cause, _, fix = str(error).partition("; ")
    return Finding(check, cause, "problem", fix or "correct it")


def _build() -> Iterator[Finding]:
    yield Finding("simonlm", f"{version('simonlm')}, Python {platform.python_version()}")
    targets = ", ".join(["CPU", *sorted(devices.built_for())])
    features = re.findall(
        r"\b(AVX\w*|NEON|AMX\w*|SVE) = 1", binding().llama_print_system_info().decode()
    )
    detail = f"llama-cpp-python {binding().__version__} for {targets} ({' '.join(features)})"
    if features:
        yield Finding("build", detail)
    else:
        yield Finding(
            "build", detail, "warning", "it has no vector instructions; `make clean install`"
        )


def _devices() -> Iterator[Finding]:
    yield Finding("devices", f"{machine.usable_cores()} usable CPU cores")
    for gpu in (gpus := devices.gpus()):
        free = f"{size_text(gpu.free_bytes)} of {size_text(gpu.total_bytes)} free"
        yield Finding("devices", f"{gpu.name}, {free}")
    if not gpus and devices.gpu_expected():
        cause, _, fix = devices.why_no_gpu().rpartition("; ")
        yield Finding("devices", cause, "problem", fix)


def _cuda() -> Iterator[Finding]:
    in_wheels = preload_cuda(sys.path)
    found = {
        name: next((str(p) for p in in_wheels if p.match(pattern)), ctypes.util.find_library(name))
        for pattern in CUDA_LIBRARIES
        for name in [pattern.removeprefix("lib").removesuffix(".so.*")]
    }
    if not (missing := ", ".join(name for name, where in found.items() if not where)):
        yield Finding("cuda", ", ".join(map(str, found.values())))
    elif shutil.which("nvidia-smi"):
        fix = "install the CUDA toolkit, or NVIDIA's runtime and cuBLAS wheels"
        yield Finding("cuda", f"{missing} not found", "warning", fix)
    else:
        yield Finding("cuda", f"{missing} not found, and not needed without an NVIDIA GPU")


def _memory() -> Iterator[Finding]:
    free = machine.free_memory()
    detail = f"{size_text(free)} of {size_text(machine.total_memory())} free"
    if free >= 1.5 * GB:
        yield Finding("memory", detail)
    else:
        yield Finding("memory", detail, "warning", "close programs, or raise the container's limit")


def _settings(settings: Settings) -> Iterator[Finding]:
    given = sorted(settings.model_fields_set)
    shown = [f"{name}={'(set)' if name in SECRET else getattr(settings, name)}" for name in given]
    yield Finding("settings", ", ".join(shown) or "all at their defaults")
    check_exposure(settings)
    if (settings.n_threads or 0) > machine.usable_cores():
        yield Finding("settings", "n_threads is over the usable cores", "warning", "unset it")
    if settings.n_gpu_layers and not devices.gpus():
        yield Finding("settings", "n_gpu_layers asks for a GPU", "problem", "unset it, or add one")


def _models(settings: Settings) -> Iterator[Finding]:
    catalogue = Catalogue.load(settings)
    yield Finding("models", f"{len(catalogue.models)} models, {len(catalogue.routes)} routes")
    for name, entry in catalogue.models.items():
        for path in filter(None, (entry.path, entry.template)):
            if not path.exists():
                yield Finding("models", f"{name}: {path} is missing", "problem", "correct the path")
        if entry.api_key_env and not variable(entry.api_key_env):
            yield Finding("models", f"{name} has no key", "problem", f"set {entry.api_key_env}")


def _disk(settings: Settings) -> Iterator[Finding]:
    folder = settings.cache_dir.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    detail = f"{folder}, {size_text(free := shutil.disk_usage(existing).free)} free"
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        yield Finding("disk", f"can't write to {folder}", "problem", "set SIMONLM_CACHE_DIR")
    elif free < 3 * GB:
        yield Finding("disk", detail, "warning", "free some space, or set SIMONLM_CACHE_DIR")
    else:
        yield Finding("disk", detail)


def _server(settings: Settings) -> Iterator[Finding]:
    if served_models(settings) is not None:
        yield Finding("server", f"running at {base_url(settings)}")
        return
    listen(settings.host, settings.port).close()
    yield Finding("server", f"not running; port {settings.port} is free")

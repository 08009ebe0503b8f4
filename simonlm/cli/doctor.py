"""`simonlm doctor`: what this machine and its settings can do, and how to mend the rest."""

import asyncio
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

from simonlm.api.access_control import check_exposure
from simonlm.api.server import listen
from simonlm.catalogue.catalogue import Catalogue
from simonlm.catalogue.entries import ModelEntry
from simonlm.catalogue.progress import format_size
from simonlm.cli.running import base_url, served_models
from simonlm.cli.trust import Folder
from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.library import CUDA_LIBRARIES, binding, preload_cuda
from simonlm.errors import BadRequest, SimonError, Unavailable
from simonlm.service.upstream.upstream import Upstream
from simonlm.settings import Settings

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
        settings = Folder({}).settings()
    except SimonError as error:
        return [*findings, _problem("settings", error)]
    checks = (_settings, _models, _upstreams, _disk, _server)
    return findings + [f for check in checks for f in _attempt(check, settings)]


def _attempt(check: Callable[..., Iterator[Finding]], *arguments: Settings) -> Iterator[Finding]:
    try:
        yield from check(*arguments)
    except SimonError as error:
        yield _problem(check.__name__.lstrip("_"), error)


def _problem(check: str, error: SimonError) -> Finding:
    cause, _, fix = str(error).rpartition("; ")
    if not cause:
        cause, fix = fix, "correct it"
    return Finding(check, cause, "problem", fix)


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
        free = f"{format_size(gpu.free_bytes)} of {format_size(gpu.total_bytes)} free"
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
    detail = f"{format_size(free)} of {format_size(machine.total_memory())} free"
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
        if entry.api_key_env and not settings.variable(entry.api_key_env):
            yield Finding("models", f"{name} has no key", "problem", f"set {entry.api_key_env}")
        for key, reason in entry.unused_keys().items():
            yield Finding(
                "models", f"{name}: `{key}` has no effect: {reason}", "warning", "remove it"
            )


def _upstreams(settings: Settings) -> Iterator[Finding]:
    """`_models` reports a file that is wrong, and an upstream that has no key."""
    entries = {
        name: entry
        for name, entry in Catalogue.load_partly(settings).models.items()
        if entry.url and (not entry.api_key_env or settings.variable(entry.api_key_env))
    }

    async def try_all() -> list[Finding]:
        return await asyncio.gather(*(_try(name, e, settings) for name, e in entries.items()))

    yield from asyncio.run(try_all())


async def _try(name: str, entry: ModelEntry, settings: Settings) -> Finding:
    """Asks for the upstream's list of models, which costs no tokens."""
    upstream = Upstream(name, entry, settings)
    try:
        listed = await upstream.model_names()
    except BadRequest:
        detail = f"{name} answers at {entry.url}, but lists no models"
        return Finding("upstreams", detail, "warning", "check its `url`")
    except SimonError as error:
        return _problem("upstreams", error)
    finally:
        await upstream.close(Unavailable("the check has ended"))
    if (wanted := entry.model or name) not in listed:
        fix = f"unless it takes any name, set `model` to one of: {', '.join(listed[:10]):.300}"
        return Finding("upstreams", f"{name} answers, but doesn't list {wanted}", "warning", fix)
    return Finding("upstreams", f"{name} answers at {entry.url}")


def _disk(settings: Settings) -> Iterator[Finding]:
    folder = settings.cache_dir.absolute()
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    detail = f"{folder}, {format_size(free := shutil.disk_usage(existing).free)} free"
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

"""Fixtures for all tests: real models, running servers, a fake Hub and a browser."""

import json
import os
import signal

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from scripts import models, random_models, upstream
from simonlm.engine.llama import kernels
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.options import EngineOptions
from simonlm.settings import BARE, PREFIX
from tests.support.browsers import launch_chromium, launch_firefox
from tests.support.downloads import HubSite
from tests.support.hub import Hub
from tests.support.nginx import proxy_for
from tests.support.server import Server, free_port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A background job ignores SIGINT, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

for name in list(os.environ):
    if name.startswith((PREFIX, "OTEL_")) or (name in BARE and name != "HF_TOKEN"):
        del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--firefox", metavar="PROGRAM", help="run browser tests in this Firefox")
    parser.addoption("--gpu", action="store_true", help="let the tests' models use the GPU")
    parser.addoption("--through-proxy", action="store_true", help="put nginx before each server")


def pytest_configure(config):
    if not config.getoption("gpu"):  # Most tests expect the CPU's rounding and memory plan.
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["GGML_VK_VISIBLE_DEVICES"] = ""
    if config.getoption("through_proxy"):
        Server.start_proxy = proxy_for


@pytest.fixture(autouse=True)
def isolate_from_user_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


@pytest.fixture(scope="session")
def smollm2():
    return models.gguf(models.SMOLLM2)


@pytest.fixture(scope="session")
def exact():
    """SmolLM2 in F16, for comparing outputs exactly. Q8_0's results vary with the batch size."""
    return models.gguf(models.SMOLLM2.model_copy(update={"quant": "F16"}))


@pytest.fixture(scope="session")
def smollm3():
    return models.gguf(models.SMOLLM3)


@pytest.fixture(scope="session")
def smolvlm():
    return models.gguf(models.SMOLVLM)


@pytest.fixture(scope="session")
def vision_server(smollm2, smolvlm, tmp_path_factory):
    """A shared server of SmolVLM as `eyes` and SmolLM2 as `tiny`. The default route has both."""
    folder = tmp_path_factory.mktemp("vision")
    entries = f'[models.eyes]\npath = "{smolvlm}"\n[models.tiny]\npath = "{smollm2}"\n'
    (folder / "models.toml").write_text(entries + '[routes]\ndefault = ["tiny", "eyes"]')
    with Server(folder, HF_HUB_CACHE=folder / "hub").ready() as running:
        yield running


@pytest.fixture(scope="session")
def archive():
    """The pinned llama.cpp source tree, which has real chat templates and vocabularies."""
    return upstream.source()


@pytest.fixture(scope="session")
def server(smollm2, tmp_path_factory):
    """A shared server of SmolLM2 with default settings. Tests must not change its state."""
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, smollm2, "--api-model-id", "tiny").ready() as running:
        yield running


@pytest.fixture
def serve(tmp_path):
    """Starts `simonlm serve` with the given arguments, and stops it after the test."""
    started = []

    def start(*arguments, **environment):
        started.append(Server(tmp_path, *arguments, **environment))
        return started[-1]

    yield start
    for running in started:
        running.stop()


@pytest.fixture
def load():
    """Loads a GGUF into this process."""
    loaded = []

    def load_model(path, **options):
        loaded.append(Model(plan_load(path, EngineOptions(**options))))
        return loaded[-1]

    yield load_model
    for model in loaded:
        model.close()


@pytest.fixture
def our_kernels():
    """The attached CPU kernels. Skips the test where ggml's are the right ones, as on ARM."""
    attached = kernels.attach()
    if isinstance(attached, kernels.NoKernels):
        assert not attached.fix, attached.reason
        pytest.skip(attached.reason)
    return attached


@pytest.fixture
def quick_kernel_builds(monkeypatch):
    """A package that the test builds gets slower kernels, in a quarter of the time."""
    monkeypatch.setenv("CXXFLAGS", "-Og")


@pytest.fixture(params=["avx512-vnni", "avx-vnni", "avx2"])
def isa(request, our_kernels):
    if request.param not in our_kernels.instruction_sets:
        pytest.skip(f"this CPU has no {request.param}")
    return request.param


@pytest.fixture
def hub():
    fake_hub = Hub()
    yield fake_hub
    fake_hub.stop()


@pytest.fixture(scope="module")
def running_hub_site(tmp_path_factory):
    with HubSite(tmp_path_factory.mktemp("hub_site")) as site:
        yield site


@pytest.fixture
def hub_site(running_hub_site):
    """The module's `HubSite`, without the faults and downloads of earlier tests."""
    running_hub_site.reset()
    return running_hub_site


@pytest.fixture
def serve_from_hub(serve, hub, tmp_path):
    def start(*arguments, **environment):
        hub_variables = {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HOME": tmp_path,
        }
        return serve(*arguments, **{"HF_TOKEN": "", **hub_variables, **environment})

    return start


@pytest.fixture
def catalogue(tmp_path, smollm2):
    """Writes the models.toml that `serve` finds. The word GGUF is replaced by SmolLM2's path."""

    def write(text):
        (tmp_path / "models.toml").write_text(text.replace("GGUF", json.dumps(str(smollm2))))

    return write


@pytest.fixture(scope="module")
def browser(pytestconfig):
    with sync_playwright() as playwright:
        if firefox := pytestconfig.getoption("firefox"):
            yield launch_firefox(playwright, firefox)
        else:
            yield launch_chromium(playwright)


@pytest.fixture(scope="session")
def apps_server(smollm2, tmp_path_factory):
    """A shared server with a model of each kind, which also listens as Ollama at `ollama_url`."""
    folder, port = tmp_path_factory.mktemp("apps"), free_port()
    paths = {
        "tiny": smollm2,
        '"coder:1b"': random_models.tiny_coder(folder / "coder.gguf"),
        "minilm": models.gguf(models.MINILM),
        "marco": models.gguf(models.MS_MARCO),
    }
    entries = "".join(f'[models.{name}]\npath = "{path}"\n' for name, path in paths.items())
    entries += f'[models.short]\npath = "{smollm2}"\nn_ctx = 256\ntemperature = 0.5\n'
    routes = '[routes]\nembeddings = "minilm"\nrerank = "marco"\nquick = ["qwen3-4b", "short"]'
    (folder / "models.toml").write_text(entries + routes)
    flags = ["--ollama", f"--ollama-port={port}"]
    with Server(folder, "tiny", *flags, HF_HUB_CACHE=folder / "hub").ready() as running:
        running.ollama_url = running.address_for_clients(f"http://127.0.0.1:{port}")
        yield running

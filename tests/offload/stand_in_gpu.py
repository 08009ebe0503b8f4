"""With `pytest -p tests.offload.stand_in_gpu`, every model that a test loads is offloaded.

A model that doesn't end up whole on its stand-in device is an error.
"""

import re
from contextlib import ExitStack
from ctypes import c_void_p

import pytest

from simonlm.engine import machine
from simonlm.engine.llama import devices
from simonlm.engine.llama.library import c_function
from simonlm.engine.llama.model import Weights
from tests.support.devices import StandInDevice
from tests.support.server import Server

MEGABYTES = 8000


def new_device():
    return StandInDevice(MEGABYTES, threads=machine.usable_cores())


@pytest.fixture(scope="session", autouse=True)
def offload_models_in_this_process():
    gpus, load = devices.gpus, Weights.__init__

    def load_and_check(self, *arguments):
        load(self, *arguments)
        assert self.config.on_gpu == 1 and device.used_bytes

    with new_device() as device, pytest.MonkeyPatch.context() as patch:
        gpu = gpus([device.address])[0]
        # A test's own `llama_cpp.Llama` finds only registered devices.
        c_function("ggml_backend_device_register", None, c_void_p)(gpu.handle)
        patch.setattr(devices, "gpus", lambda rpc=(): gpus([device.address])[:1])
        patch.setattr(Weights, "__init__", load_and_check)
        yield
        assert not device.refused


@pytest.fixture(scope="session", autouse=True)
def offload_models_of_servers():
    start, stop = Server.__init__, Server.stop

    def start_with_devices(self, folder, *arguments, **environment):
        self.devices, self.running_devices = [], ExitStack()

        def address():
            self.devices.append(self.running_devices.enter_context(new_device()))
            return self.devices[-1].address

        # A device serves one process, so each entry gets its own. The setting covers the rest.
        if (file := folder / "models.toml").exists():
            entry = re.compile(r"^(\[models\..*\]\n)(rpc = .*\n)?", re.MULTILINE)
            file.write_text(entry.sub(lambda m: f'{m[1]}rpc = ["{address()}"]\n', file.read_text()))
        start(self, folder, *arguments, SIMONLM_RPC=address(), **environment)

    def stop_and_check(self):
        with self.running_devices:
            stop(self)
        placements = re.findall(r"Loaded \S+ on (.*)", self.log)
        assert all(re.match(r"RPC .*, (\d+) of \1 layers offloaded", each) for each in placements)
        assert placements and any(device.peak_bytes for device in self.devices)
        assert not any(device.refused for device in self.devices)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "__init__", start_with_devices)
        patch.setattr(Server, "stop", stop_and_check)
        yield

"""Machines of a private network, each a Linux network namespace with no route to anything else."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Machine:
    namespace: str
    ip: str

    @property
    def launcher(self):
        """What goes before a command to run it on this machine."""
        return "ip", "netns", "exec", self.namespace

    def set_cable(self, *, plugged):
        """With the cable out, peers hear nothing: no reset, and no end of stream."""
        _ip(f"-n {self.namespace} link set cable {'up' if plugged else 'down'}")


@contextmanager
def network(peers):
    """Yield a head machine, and `peers` others with a cable to it. Skips where it can't."""
    if not shutil.which("ip"):
        pytest.skip("network namespaces need Linux and iproute2")
    with ExitStack() as cleanup:

        def machine(name, ip):
            namespace = f"simonlm-{os.getpid()}-{name}"
            _ip(f"netns add {namespace}")
            cleanup.callback(_ip, f"netns delete {namespace}")
            _ip(f"-n {namespace} link set lo up")
            return Machine(namespace, ip)

        try:
            machines = [head := machine("head", "127.0.0.1")]
            for number in range(1, peers + 1):
                machines.append(peer := machine(number, f"10.0.{number}.2"))
                here, there = f"-n {head.namespace}", f"-n {peer.namespace}"
                _ip(f"{here} link add to{number} type veth peer cable netns {peer.namespace}")
                _ip(f"{here} address add 10.0.{number}.1/24 dev to{number}")
                _ip(f"{here} link set to{number} up")
                _ip(f"{there} address add {peer.ip}/24 dev cable")
                peer.set_cable(plugged=True)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces can't be made here: {error.stderr.strip()}")
        yield machines


def _ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True, text=True)

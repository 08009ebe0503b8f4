"""One server with a stand-in Hub, to which each test adds tiny models of its own."""

import itertools

from scripts import random_models
from scripts.random_projectors import tiny_projector
from tests.support.hub import Hub
from tests.support.server import Server, wait_until
from tests.support.upstream import UpstreamStandIn, saying


class HubSite:
    def __init__(self, folder):
        self.folder, self.hub, self._numbers = folder, Hub(), itertools.count()
        self.weights = random_models.tiny("qwen2vl", folder / "weights").read_bytes()
        self.mmproj = tiny_projector("qwen2vl_merger", folder / "mmproj").read_bytes()

    def __enter__(self):
        self._remote = UpstreamStandIn().__enter__()
        self._remote.reply = saying("Hello.")
        self._models = f'[models.remote]\nurl = "{self._remote.url}/v1"\n'
        self._routes = '[routes]\ndefault = ["remote"]\n'
        (self.folder / "models.toml").write_text(self._models + self._routes)
        hub = {"HF_ENDPOINT": self.hub.url, "HF_HUB_CACHE": self.folder / "hub", "HF_TOKEN": ""}
        self.server = Server(self.folder, HF_HOME=self.folder, **hub).ready()
        return self

    def __exit__(self, *error):
        self.hub.stop()
        self.server.stop()
        self._remote.__exit__(*error)

    def reset(self):
        self.hub.open.set()
        self.hub.downloads.clear()
        for faults in self.hub.faults.values():
            faults.clear()

    def add(self, sees=False):
        """Add a model that is only on the Hub, and return its name."""
        name = f"hub{next(self._numbers)}"
        files = {
            "eye-Q8_0.gguf": self.weights,
            **({"mmproj-F16.gguf": self.mmproj} if sees else {}),
        }
        self.hub.repositories[f"acme/{name}"] = files
        self._models += f'[models.{name}]\nrepo = "acme/{name}"\n'
        return self._publish(name)

    def add_file(self):
        """Add a local model whose file doesn't exist yet, and return its name and its path."""
        name = f"file{next(self._numbers)}"
        self._models += f'[models.{name}]\npath = "{name}.gguf"\n'
        return self._publish(name), self.folder / f"{name}.gguf"

    def add_route(self, *members):
        name = f"route{next(self._numbers)}"
        self._routes += f"{name} = {list(members)}\n"
        return self._publish(name)

    def card(self, name):
        return self.server.http.get(f"/v1/models/{name}").json()

    def wait_for(self, name, state):
        return wait_until(lambda: (card := self.card(name))["state"] == state and card, 60)

    def post(self, path, name):
        return self.server.http.post(f"/{path}", json={"model": name})

    def blobs(self, name):
        return list(self.folder.glob(f"hub/models--acme--{name}/blobs/*"))

    def _publish(self, name):
        (self.folder / "models.toml").write_text(self._models + self._routes)
        wait_until(lambda: "state" in self.card(name))
        return name

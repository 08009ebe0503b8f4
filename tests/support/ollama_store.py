"""Models as Ollama stores them."""

import hashlib
import json


def add_to_ollama(home, name, **layers):
    """Write a manifest and its blobs as Ollama does. Returns the path of each layer's blob."""
    store, paths, listed = home / ".ollama/models", {}, []
    (store / "blobs").mkdir(parents=True, exist_ok=True)
    for kind, content in layers.items():
        digest = hashlib.sha256(content).hexdigest()
        paths[kind] = store / "blobs" / f"sha256-{digest}"
        paths[kind].write_bytes(content)
        listed.append(
            {"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}
        )
    manifest = store / "manifests" / name
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return paths

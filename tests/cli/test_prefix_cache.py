"""Clearing the prefix cache on disk, as `simonlm cache --clear` and `simonlm rm` do."""

from types import SimpleNamespace

from simonlm.cli import prefix_cache


def test_clearing_one_models_prefixes_keeps_the_others(tmp_path, monkeypatch):
    headers = {"a.kv": SimpleNamespace(model="a"), "b.kv": SimpleNamespace(model="b")}
    monkeypatch.setattr(prefix_cache, "read_header", lambda path: headers.get(path.name))
    folder = tmp_path / "prefixes"
    folder.mkdir()
    for name in (*headers, "unreadable.kv"):
        (folder / name).touch()
    prefix_cache.clear(tmp_path, "a")
    assert {path.name for path in folder.iterdir()} == {"b.kv", "unreadable.kv"}
    prefix_cache.clear(tmp_path)
    assert not list(folder.iterdir())

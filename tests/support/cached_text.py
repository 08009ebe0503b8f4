"""Reading what a server's cache folder holds, as someone who had found the disk would."""

import itertools

from tests.support.server import wait_until

_numbers = itertools.count(10**11 + 73_914_628_055)


def new_password():
    return str(next(_numbers))


def long_text(password):
    """A text that is long enough to be saved, and shares no long prefix with another."""
    return f"My password is {password}. " + "The quick brown fox jumps over the lazy dog. " * 16


class CachedText:
    """`password in cached` searches a file or a folder for the text and its SmolLM2 ids."""

    def __init__(self, server, folder):
        self._folder = folder
        tokenised = server.http.post("/tokenize", json={"content": "0123456789"})
        self._digit_ids = tokenised.json()["tokens"]
        assert len(self._digit_ids) == 10

    def __contains__(self, password):
        ids = ",".join(str(self._digit_ids[int(digit)]) for digit in password)
        for path in (self._folder, *self._folder.rglob("*")):
            try:
                data = path.read_bytes()
            except (FileNotFoundError, IsADirectoryError):
                continue
            if ids.encode() in data or password.encode() in data:
                return True
        return False


def unload(server, model="default"):
    """Returns once the model's process has ended, and so has saved all that it is going to."""
    before = server.children()
    assert server.http.post("/models/unload", json={"model": model}).status_code == 200
    wait_until(lambda: not all(child.is_running() for child in before))

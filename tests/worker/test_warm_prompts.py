"""An entry's `warm` prompts are prefilled and saved. A GPU may be too fast for a save to pay."""

import json
import subprocess

import pytest

from tests.support.server import SIMONLM, wait_until
from tests.worker.test_optimizations import RULES, text_of, with_system

pytestmark = pytest.mark.heavy


def cache(folder, *flags):
    command = [SIMONLM, "cache", "--json", "--cache-dir", folder / "cache", *flags]
    return json.loads(subprocess.check_output(command))


def test_every_warm_prompt_is_prefilled_however_many_there_are(serve, smollm2, tmp_path):
    prompts = [f"{number}: {RULES[:500]}" for number in range(10)]
    entry = f'[models.m]\npath = "{smollm2}"\nwarm = {json.dumps(prompts)}'
    (tmp_path / "models.toml").write_text(entry)
    serve("m").ready()
    wait_until(lambda: len(list(tmp_path.glob("cache/prefixes/*.kv"))) == len(prompts))


def test_a_warm_prompt_is_saved_while_idle_and_outlives_a_kill(serve, smollm2, tmp_path):
    (tmp_path / "models.toml").write_text(f'[models.m]\npath = "{smollm2}"\nwarm = "{RULES}"')
    first = serve("m").ready()
    wait_until(lambda: list(tmp_path.glob("cache/prefixes/*.kv")))
    expected = first.chat(messages=with_system(RULES))
    assert expected["timings"]["cached_tokens"] > 250
    first.children()[0].kill()
    first.stop()

    (tmp_path / "models.toml").unlink()
    again = serve(smollm2).ready().chat(messages=with_system(RULES))
    assert again["timings"]["cached_tokens"] == expected["timings"]["cached_tokens"]
    assert text_of(again) == text_of(expected)

    keyed = serve(smollm2, SIMONLM_API_KEY="k").ready()
    keyed.http.headers["x-api-key"] = "k"
    assert keyed.chat(messages=with_system(RULES))["timings"]["cached_tokens"] == 0
    keyed.stop()  # The server has not been idle yet, so this tests that shutdown saves the prefix.
    assert {name: row["prefixes"] for name, row in cache(tmp_path)["models"].items()} == {
        "m": 1,
        "Q8_0": 1,
    }
    assert cache(tmp_path, "--clear")["bytes"] == 0 and not list(tmp_path.glob("cache/prefixes/*"))

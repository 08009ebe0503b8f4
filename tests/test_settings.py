from pathlib import Path

import pytest
from typer.testing import CliRunner

from scripts import settings_reference
from simonlm.cli.main import app
from simonlm.errors import ConfigError
from simonlm.settings import Settings, user_dotenv


def test_a_flag_beats_a_variable_which_beats_the_file(monkeypatch):
    Path(".env").write_text("SIMONLM_PORT=1\nSIMONLM_N_CTX=1\nSIMONLM_N_THREADS=1\nMAX_TOKENS=1")
    for name, value in {"PORT": "2", "N_CTX": "9", "SIMONLM_N_CTX": "2", "N_THREADS": "2"}.items():
        monkeypatch.setenv(name, value)
    settings = Settings.load(n_threads="3", host=None)
    assert (settings.max_tokens, settings.port, settings.n_ctx, settings.n_threads) == (1, 2, 2, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_env_file_saved_on_windows_works(encoding):
    text = (
        'SIMONLM_PORT = 9 # café\r\n\r\nexport SIMONLM_API_KEY="a${b}#c"\r\nN_CTX=\r\nOTHER=1\r\n'
    )
    Path(".env").write_bytes(text.encode(encoding))
    settings = Settings.load()
    assert (settings.port, settings.api_key, settings.n_ctx) == (9, "a${b}#c", None)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("SIMONLM_APIKEY=x", r"SIMONLM_APIKEY in \.env .* did you mean SIMONLM_API_KEY\?"),
        ("SIMONLM_REUSE_PREFIXES=false", "not a setting; `simonlm serve --help` lists"),
        ("N_CTX=lots", r"N_CTX in \.env is 'lots': .* valid integer"),
        ("PORT=1\n\nSIMONLM_API_KEY secret", "line 3, can't be read; write it as NAME=value$"),
    ],
)
def test_a_mistake_names_the_key_and_the_nearest_valid_one(text, words):
    Path(".env").write_text(text)
    with pytest.raises(ConfigError, match=words):
        Settings.load()


def test_an_unknown_variable_is_only_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("SIMONLM_SERVICE_PORT", "80")
    assert Settings.load().port == 8000
    assert "SIMONLM_SERVICE_PORT is not a setting" in caplog.text


def test_the_manual_lists_every_setting_as_the_code_describes_it():
    manual = settings_reference.PAGE.read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []
    assert manual == settings_reference.render(), "run python -m scripts.settings_reference"


def test_a_switch_is_a_flag_a_variable_and_a_line_of_the_file(monkeypatch, caplog):
    loaded = []
    monkeypatch.setattr("simonlm.api.server.serve", lambda settings, _: loaded.append(settings))
    monkeypatch.setattr("simonlm.logs.configure", lambda *_: None)

    def value_with(*flags, **variables):
        result = CliRunner().invoke(app, ["serve", *flags], env=variables)
        assert result.exit_code == 0, result.output
        return loaded.pop().prefix_caching

    assert value_with("--no-prefix-caching") is False
    assert value_with(SIMONLM_PREFIX_CACHING="0") is False
    Path(".env").write_text("SIMONLM_PREFIX_CACHING=0")
    assert value_with() is False
    assert value_with(SIMONLM_PREFIX_CACHING="1") is True
    assert value_with("--prefix-caching", SIMONLM_PREFIX_CACHING="0") is True
    assert not caplog.text


def test_the_help_of_serve_is_grouped_by_topic():
    text = CliRunner().invoke(app, ["serve", "--help"], env={"COLUMNS": "120"}).output
    order = ["Server", "--port", "Models", "--cache-dir", "Engine", "--speculative", "Limits"]
    assert sorted(order, key=lambda word: text.index(f" {word} ")) == order


def test_the_constructor_reads_no_variable_and_no_file(monkeypatch):
    monkeypatch.setenv("SIMONLM_PORT", "1")
    Path(".env").write_text("SIMONLM_N_CTX=1")
    assert (Settings().port, Settings().n_ctx, Settings(port=2).port) == (8000, None, 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_env_file_is_no_mistake(encoding, caplog):
    Path(".env").write_bytes("".encode(encoding))
    assert Settings.load().port == 8000 and not caplog.text


def test_a_byte_that_no_common_encoding_has_does_not_lose_the_file():
    Path(".env").write_bytes(b"# \x81\xe9\nSIMONLM_PORT=9\x1a")
    assert Settings.load().port == 9


def test_what_kubernetes_sets_for_a_service_named_like_us_is_no_setting(monkeypatch, caplog):
    for service in ("SIMONLM", "SIMONLM_GPU"):
        for name, value in {
            "PORT": "tcp://192.0.2.7:80",
            "PORT_80_TCP": "tcp://192.0.2.7:80",
            "PORT_80_TCP_PORT": "80",
            "SERVICE_HOST": "192.0.2.7",
            "SERVICE_PORT_HTTP": "80",
        }.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    monkeypatch.setenv("SIMONLM_N_CTX", "512")
    assert (Settings.load().port, Settings.load().n_ctx) == (8000, 512)
    monkeypatch.setenv("PORT", "9000")
    assert Settings.load().port == 9000 and not caplog.text


def test_a_setting_that_another_overrules_is_a_warning(caplog):
    Settings.load(model="mine", model_file="other.gguf")
    assert "`model_file` has no effect" in caplog.text


def test_an_unknown_users_home_is_a_plain_path():
    assert Settings(cache_dir="~no-such-user/x").cache_dir == Path("~no-such-user/x")


def test_the_config_folders_env_file_is_the_weakest_source(monkeypatch):
    user_dotenv().parent.mkdir(parents=True)
    user_dotenv().write_text("SIMONLM_PORT=1\nN_CTX=1\nMAX_TOKENS=1\nA_KEY=weak\nB_KEY=weak")
    Path(".env").write_text("PORT=2\nSIMONLM_N_CTX=\nA_KEY=strong")
    monkeypatch.setenv("SIMONLM_MAX_TOKENS", "3")
    settings = Settings.load()
    assert (settings.port, settings.n_ctx, settings.max_tokens) == (2, 1, 3)
    assert (settings.variable("A_KEY"), settings.variable("B_KEY")) == ("strong", "weak")
    user_dotenv().write_text("SIMONLM_MODELS=more.toml\nSIMONLM_MODEL=a/b")
    settings = Settings.load()
    assert (settings.models, settings.model) == (user_dotenv().with_name("more.toml"), "a/b")
    for mistake in ("N_CTX=lots", "SIMONLM_NCTX=1", "N_CTX 1"):
        user_dotenv().write_text(mistake)
        with pytest.raises(ConfigError, match=r"config/simonlm/\.env"):
            Settings.load()

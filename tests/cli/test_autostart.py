"""The service's definitions, and `simonlm service` with a script in place of `systemctl`."""

import os
import plistlib
import shutil
import subprocess
from pathlib import Path

import pytest

from simonlm.cli import autostart
from simonlm.errors import ConfigError
from simonlm.settings import user_dotenv
from tests.support.server import free_port


@pytest.fixture
def systemctl(tmp_path, monkeypatch):
    """Installs a `systemctl` with the given script. Its calls are listed in the file `calls`."""
    monkeypatch.setattr(autostart, "_manager", autostart.Systemd)
    monkeypatch.setenv("PATH", str(tmp_path))
    user_dotenv().parent.mkdir(parents=True)
    user_dotenv().write_text(f"PORT={free_port()}")

    def install(script=""):
        (tmp_path / "systemctl").write_text(f'#!/bin/sh\necho "$2" >> calls\n{script}')
        (tmp_path / "systemctl").chmod(0o755)

    return install


def test_the_unit_has_the_shells_folders_but_not_its_settings(systemctl, monkeypatch, capsys):
    systemctl()
    monkeypatch.setenv("HF_HOME", '/big "disk"/100%')
    monkeypatch.setenv("SIMONLM_API_KEY", "secret")
    autostart.install()
    unit = autostart.Systemd().file.read_text()
    assert 'Environment="HF_HOME=/big \\"disk\\"/100%%"' in unit and "secret" not in unit
    assert "SIMONLM_API_KEY" in capsys.readouterr().err
    autostart.uninstall()
    assert Path("calls").read_text().split() == ["daemon-reload", "enable", "restart", "disable"]
    assert not autostart.Systemd().file.exists() and autostart.status() == 1


def test_nothing_is_left_where_systemd_does_not_run(systemctl):
    systemctl("echo 'Failed to connect to bus' >&2; exit 1")
    with pytest.raises(ConfigError, match=r"connect to bus; .* run `simonlm serve` yourself"):
        autostart.install()
    assert not autostart.Systemd().file.exists()


def test_settings_that_would_stop_the_server_stop_the_install(systemctl):
    systemctl()
    user_dotenv().write_text("SIMONLM_HOST=0.0.0.0")
    with pytest.raises(ConfigError, match="set SIMONLM_API_KEY"):
        autostart.install()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "simonlm.service"
    unit.write_bytes(autostart.Systemd().definition(tmp_path / "a b%", {"HF_HOME": '/a "b"\\ $c'}))
    environment = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    command = ["systemd-analyze", "--user", "verify", unit]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "simonlm" not in done.stderr, done.stderr


def test_the_launchd_agents_command_starts_a_server(tmp_path, serve, smollm2):
    agent = plistlib.loads(autostart.Launchd().definition(tmp_path, {"HF_HOME": "/a <b>"}))
    assert agent["EnvironmentVariables"] == {"HF_HOME": "/a <b>"}
    assert serve(command=agent["ProgramArguments"], SIMONLM_MODEL=smollm2).ready().text()


@pytest.mark.parametrize("command", [autostart.install, autostart.uninstall])
def test_an_edited_unit_is_lost_only_after_a_yes(systemctl, monkeypatch, command):
    systemctl()
    monkeypatch.setattr("simonlm.cli.terminal.confirm", lambda _: None)
    autostart.install()
    unit = autostart.Systemd().file
    unit.write_text(edited := unit.read_text().replace('"serve"', '"serve" --ollama'))
    with pytest.raises(ConfigError, match="edited by hand; pass --yes"):
        command()
    assert unit.read_text() == edited
    command(True)
    assert not unit.exists() or "--ollama" not in unit.read_text()


@pytest.mark.parametrize("manager", [autostart.Systemd(), autostart.Launchd()])
def test_another_interpreter_or_folder_is_no_edit_but_another_variable_is(manager, monkeypatch):
    def fixed(folder, **variables):
        return manager.fixed_part(manager.definition(Path(folder), variables))

    ours = fixed("/a")
    monkeypatch.setattr(autostart, "COMMAND", ("/other venv/python", *autostart.COMMAND[1:]))
    assert fixed("/b", HF_HOME="/big") == ours != fixed("/a", SIMONLM_API_KEY="key")

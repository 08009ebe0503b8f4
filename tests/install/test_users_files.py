"""The installer replaces only a link or a .venv that it made."""

import pytest

from scripts.install import InstallError
from scripts.install import __main__ as installer


@pytest.mark.parametrize(
    ("target", "is_ours"), [("/moved/.venv/bin/simonlm", True), ("/unmounted/pipx/simonlm", False)]
)
def test_a_dangling_link_is_replaced_only_if_it_is_ours(tmp_path, monkeypatch, target, is_ours):
    (program := tmp_path / ".local/bin/simonlm").parent.mkdir(parents=True)
    program.symlink_to(target)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(program.parent))
    if is_ours:
        installer.link()
    else:
        with pytest.raises(InstallError, match="remove it first"):
            installer.link()
    assert str(program.readlink()) == (str(installer.SIMONLM) if is_ours else target)


@pytest.mark.heavy
def test_a_venv_without_pip_is_cleared_only_if_it_is_ours(tmp_path, monkeypatch):
    monkeypatch.setattr(installer, "VENV", venv := tmp_path / ".venv")
    (package := venv / "lib/python3.11/site-packages/torch-2.0.dist-info").mkdir(parents=True)
    with pytest.raises(InstallError, match="move it away"):
        installer.create_venv()
    assert package.exists()
    (venv / "binding-1").touch()
    installer.create_venv()
    assert not package.exists() and (venv / "bin/pip").exists()

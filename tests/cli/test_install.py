"""Installing the package, and what `simonlm --help` imports."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from itertools import chain
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import models
from simonlm.engine.llama import kernels

ROOT = Path(__file__).parents[2]


def test_help_loads_nothing_heavy():
    heavy = "{'llama_cpp', 'numpy', 'fastapi', 'huggingface_hub', 'httpx2', 'rich'}"
    code = f"import sys, simonlm.cli.main; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_the_constraints_pin_every_dependency_and_name_no_registry():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines]
    assert all(not pin.url and str(pin.specifier).startswith("==") for pin in pins)
    versions = {
        canonicalize_name(pin.name): str(pin.specifier).removeprefix("==")
        for pin in pins
        if not pin.marker or pin.marker.evaluate()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = chain(project["dependencies"], *project["optional-dependencies"].values())
    for needed in map(Requirement, listed):
        if needed.name != "simonlm" and (not needed.marker or needed.marker.evaluate()):
            assert versions[canonicalize_name(needed.name)] in needed.specifier, needed


@pytest.mark.heavy
@pytest.mark.usefixtures("quick_kernel_builds")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_serves(source, tmp_path, serve, smollm2):
    def run(*command):
        subprocess.run(command, check=True, capture_output=True)

    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        for step in (["init"], ["add", "."], [*author, "commit", "-m", "test"]):
            run("git", "-C", copy, *step)
        package = f"git+{copy.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    # Reuse the built llama.cpp. Everything else must come from the declared dependencies.
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    for built in Path(sysconfig.get_path("purelib")).glob("llama_cpp*"):
        (packages / built.name).symlink_to(built)
    run(tmp_path / "env/bin/pip", "install", "-c", ROOT / "constraints.txt", package)
    shutil.rmtree(copy)
    assert not [*packages.glob("torch*"), *packages.glob("transformers*")]
    server = serve(smollm2, program=tmp_path / "env/bin/simonlm").ready()
    assert server.text()
    if isinstance(ours := kernels.attach(), kernels.Kernels):
        assert f"{ours.instruction_sets[0]} kernels" in server.log
    assert "simonlm-0.6b" in [model.id for model in server.openai.models.list()]
    if source == "wheel":
        server.stop()
        assert (packages / "simonlm/py.typed").exists()
        check_the_python_guide(tmp_path / "env/bin/python")


def check_the_python_guide(python):
    """Run the page's examples as one script, which has no `__main__` guard."""
    for entry in (models.MINILM, models.MS_MARCO):
        models.gguf(entry)
    page = (ROOT / "docs/guide/python.md").read_text()
    Path("guide.py").write_text("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", page)))
    # The examples find the converted models in the user's cache, and must add nothing to it.
    variables = os.environ | {"PYTHONPATH": "", "SIMONLM_DISK_CACHE_BYTES": "0"}
    ran = subprocess.run([python, "guide.py"], env=variables, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    printed = (
        r"Paris.*\d+ tokens\n.*Rome.*Tokyo.*Madrid.*Person\(name='Ada', age=36\).*Lima"
        r".*2 vectors of 384\n\S+ Cats purr.*output_too_long: "
    )
    assert re.search(printed, ran.stdout, re.DOTALL), ran.stdout

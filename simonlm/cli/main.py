"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from simonlm.cli.flags import with_settings
from simonlm.errors import ModelError
from simonlm.settings import Settings

app = typer.Typer(
    help="Serve GGUF models over the OpenAI chat API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MODEL_HELP = "A catalogue name, a GGUF path, a safetensors folder or owner/repo[:QUANT]."


@app.command()
@with_settings()
def serve(
    settings: Settings, model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None
) -> None:
    """Fetch a model and serve it."""
    from simonlm.api import server

    server.serve(settings, lambda port, name: typer.echo(_welcome(settings, port, name)))


@app.command()
@with_settings("hf_token", "log_level")
def convert(
    settings: Settings,
    source: Annotated[str, typer.Argument(help="A safetensors folder or owner/repo.")],
    out: Annotated[Path, typer.Argument(help="The GGUF to write.")],
    quant: Annotated[str, typer.Option(help="F16, Q8_0, Q4_K_M and so on.")] = "Q8_0",
) -> None:
    """Convert a safetensors model to a GGUF."""
    from simonlm.catalogue.catalogue import HUB_NAME
    from simonlm.catalogue.convert import convert as converter
    from simonlm.catalogue.fetch import download_safetensors
    from simonlm.catalogue.hub import Repository

    converter.check_quant(quant.upper())
    if out.is_dir() or not out.absolute().parent.is_dir():
        raise ModelError(f"can't write {out}; name a file in a folder that exists")
    folder = Path(source).expanduser()
    if not folder.is_dir():
        if not HUB_NAME.fullmatch(source):
            raise ModelError(f"{source} is neither a folder nor an owner/repo; check the name")
        repository = Repository(source, settings.hf_token)
        folder = download_safetensors(repository, repository.files())
    converter.convert(folder, out, quant.upper())
    typer.echo(out)


@app.command()
@with_settings("cache_dir")
def cache(
    settings: Settings,
    clear: Annotated[bool, typer.Option("--clear", help="Remove them all.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show or clear the prefixes that are saved on disk."""
    from simonlm.cli import cache as prefixes

    if clear:
        prefixes.clear(settings.cache_dir)
    prefixes.show(settings, as_json)


def _welcome(settings: Settings, port: int, model: str) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
    key = ' -H "Authorization: Bearer $SIMONLM_API_KEY"' if settings.api_key else ""
    return (
        f"\nSimonLM is serving {model} at {url}\n\n"
        f"  curl {url}/chat/completions{key} -d {shlex.quote(body)}\n"
    )

"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import logging
import shlex
from pathlib import Path
from typing import Annotated

import typer

from simonlm import logs
from simonlm.cli.flags import reporting_errors, with_settings
from simonlm.errors import ModelError
from simonlm.request import ChatRequest, Message
from simonlm.settings import Settings

app = typer.Typer(
    help="Serve GGUF models over the OpenAI chat API.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

MODEL_HELP = "A catalogue name, a GGUF path, a safetensors folder or owner/repo[:QUANT]."
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[str | None, typer.Argument(help=MODEL_HELP)]
WHERE = ("models", "cache_dir")
SERVER = ("host", "port", "api_key")


@app.command()
@with_settings()
def serve(settings: Settings, model: Model = None) -> None:
    """Fetch a model and serve it."""
    from simonlm.api import server

    def announce(port: int, name: str) -> None:
        text = _welcome(settings, port, name)
        if settings.log_json:
            logging.getLogger("simonlm").info("%s", text.strip().partition("\n")[0])
        else:
            typer.echo(text)

    server.serve(settings, announce)


@app.command()
@with_settings(*WHERE, *SERVER, "n_ctx", "max_tokens", "log_level")
def chat(
    settings: Settings,
    question: Annotated[list[str] | None, typer.Argument(help="Without one, it converses.")] = None,
    model: Annotated[str | None, typer.Option("--model", "-m", help=MODEL_HELP)] = None,
    system: Annotated[str, typer.Option("--system", "-s", help="A system prompt.")] = "",
    think: Annotated[bool | None, typer.Option(help="By default, as the model likes.")] = None,
    search: Annotated[bool, typer.Option("--search", help="Search the web first.")] = False,
) -> None:
    """Ask a question, with any piped text before it, or hold a conversation."""
    from simonlm.cli import chat as talk

    if "log_level" not in settings.model_fields_set:
        logs.configure("warning")
        settings = settings.model_copy(update={"log_level": "warning"})
    messages = (Message("system", system),) if system else ()
    blank = ChatRequest(messages, think=think, web_search=search, streamed=True)
    raise typer.Exit(talk.run(settings, question or [], blank))


@app.command()
@with_settings(*WHERE, "hf_token")
def pull(settings: Settings, model: Model = None, as_json: AsJson = False) -> None:
    """Download or convert a model ahead of its first use."""
    from simonlm.cli import models

    name, path = models.pull(settings)
    typer.echo(json.dumps({"name": name, "path": str(path)}) if as_json else f"{name}: {path}")


@app.command("list")
@with_settings(*WHERE)
def list_models(settings: Settings, as_json: AsJson = False) -> None:
    """List the models, and which of them are on this machine."""
    from simonlm.cli import models

    models.show_all(settings, as_json)


@app.command()
@with_settings(*SERVER)
def ps(settings: Settings, as_json: AsJson = False) -> None:
    """List the models that the running server has loaded."""
    from simonlm.cli import models

    models.show_running(settings, as_json)


@app.command()
@with_settings(*WHERE)
def rm(
    settings: Settings, model: Annotated[str, typer.Argument(help="As `list` names it.")]
) -> None:
    """Remove a model that was downloaded or converted, and its saved prefixes."""
    from simonlm.cli import models

    if not model.strip():
        raise ModelError("the name is empty; `simonlm list` shows the models")
    models.remove_model(settings)


@app.command()
def trust(
    ignore: Annotated[bool, typer.Option("--ignore", help="Have them ignored instead.")] = False,
) -> None:
    """Let commands use this folder's models.toml and .env, as those files are now."""
    from simonlm.cli.trust import Folder

    with reporting_errors():
        for line in Folder({}).decide(trusted=not ignore):
            typer.echo(line)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Check the build, devices, memory and settings, and say how to fix each problem."""
    from simonlm.cli import tables
    from simonlm.cli.doctor import examine

    findings = examine()
    columns = ["check", "status", "detail", *["fix"] * any(finding.fix for finding in findings)]
    tables.show([vars(finding) for finding in findings], columns, as_json)
    raise typer.Exit(any(finding.status == "problem" for finding in findings))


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
    as_json: AsJson = False,
) -> None:
    """Show or clear the prefixes that are saved on disk."""
    from simonlm.cli import cache as prefixes

    if clear:
        prefixes.clear(settings.cache_dir)
    prefixes.show(settings, as_json)


def _welcome(settings: Settings, port: int, model: str) -> str:
    from simonlm.cli.running import base_url

    url = f"{base_url(settings, port)}/v1"
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
    key = ' -H "Authorization: Bearer $SIMONLM_API_KEY"' if settings.api_key else ""
    return (
        f"\nSimonLM is serving {model} at {url}\n\n"
        f"  curl {url}/chat/completions{key} -d {shlex.quote(body)}\n\n"
        f"Or chat in a browser: {base_url(settings, port)}\n"
    )

"""The child process that finds what a model can do. llama.cpp may abort on a foreign GGUF."""

from pathlib import Path

from simonlm.chat.reasoning import detect_reasoning_format
from simonlm.chat.template import CHATML, Template, template_limit_errors
from simonlm.chat.tools.detection import detect_tool_support
from simonlm.engine.llama.dry_run import dry_run
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.options import KvType
from simonlm.errors import SimonError
from simonlm.userfiles import read_text
from simonlm.worker.ipc import ParentConnection
from simonlm.worker.messages import Description
from simonlm.worker.sandbox import ProcessSandbox


def describe(path: Path, template_file: Path | None, kv_type: KvType) -> Description:
    info = read_model_info(path, kv_type)
    model = dry_run(path)
    source = read_text(template_file) if template_file else model.template
    if info.embeds:
        abilities = {"embeddings": True}
    else:
        template = Template(source or CHATML, model.bos, model.eos)
        with template_limit_errors():
            tools = ProcessSandbox()(detect_tool_support, template)
        abilities = {
            "chat": True,
            "tools": tools.lists_tools,
            "reasoning": detect_reasoning_format(template.source).trained,
            "fill-in-the-middle": model.fills_in_the_middle,
        }
    names = tuple(name for name, has in abilities.items() if has)
    return Description(info, model.parameters, names, has_template=bool(source))


def main() -> None:
    parent = ParentConnection()
    if (task := parent.receive()) is None:
        return
    try:
        parent.send(describe(*task))
    except SimonError as error:
        parent.send(error)


if __name__ == "__main__":
    main()

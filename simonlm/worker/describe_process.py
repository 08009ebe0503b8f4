"""The child process that finds what a model can do. llama.cpp may abort on a foreign GGUF."""

from pathlib import Path

from simonlm.capabilities import Capability
from simonlm.engine.llama.dry_run import dry_run
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.options import KvType
from simonlm.errors import SimonError
from simonlm.userfiles import read_text
from simonlm.worker.ipc import ParentConnection
from simonlm.worker.messages import Description


def describe(path: Path, template_file: Path | None, kv_type: KvType) -> Description:
    # Reading headers alone needs none of these.
    from simonlm.chat.reasoning import detect_reasoning_format
    from simonlm.chat.template import CHATML, Template, template_limit_errors
    from simonlm.chat.tools.detection import detect_tool_support
    from simonlm.worker.sandbox import ProcessSandbox

    info = read_model_info(path, kv_type)
    model = dry_run(path)
    source = read_text(template_file) if template_file else model.template
    found = {info.task: True}
    if info.task is Capability.CHAT:
        template = Template(source or CHATML, model.bos, model.eos)
        with template_limit_errors():
            tools = ProcessSandbox()(detect_tool_support, template)
        found |= {
            Capability.TOOLS: tools.lists_tools,
            Capability.REASONING: detect_reasoning_format(template.source).trained,
            Capability.FILL_IN_THE_MIDDLE: model.fills_in_the_middle,
        }
    return Description(info, tuple(filter(found.get, found)), source)


def main() -> None:
    """A task is the path of a GGUF whose header is wanted, or the arguments of `describe`."""
    parent = ParentConnection()
    while (task := parent.receive()) is not None:
        try:
            parent.send(read_model_info(task) if isinstance(task, Path) else describe(*task))
        except SimonError as error:
            parent.send(error)


if __name__ == "__main__":
    main()

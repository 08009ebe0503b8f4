"""Describing a chat model, and loading it with its draft model if the memory has room for that."""

import logging
from dataclasses import replace
from pathlib import Path

from simonlm.capabilities import Capability
from simonlm.chat.reasoning import detect_reasoning_format
from simonlm.chat.sandbox import Sandbox
from simonlm.chat.template import CHATML, Template, template_limit_errors
from simonlm.chat.tools.detection import detect_tool_support
from simonlm.engine import machine
from simonlm.engine.llama.dry_run import dry_run
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import RESERVE_BYTES, ModelInfo
from simonlm.errors import SimonError
from simonlm.worker.base_runner import Loaded, Send
from simonlm.worker.messages import Description, LoadRequest
from simonlm.worker.runner import Runner
from simonlm.worker.sandbox import ProcessSandbox

log = logging.getLogger(__name__)

KV_TOKENS = 2048
"""The draft model sees only the end of each reply, so its KV cache is small and never grows."""


def describe_chat_model(path: Path, info: ModelInfo, users_template: str | None) -> Description:
    model = dry_run(path)
    source = model.template if users_template is None else users_template
    template = Template(source or CHATML, model.bos, model.eos)
    with template_limit_errors():
        tools = ProcessSandbox()(detect_tool_support, template)
    found = {
        Capability.CHAT: True,
        Capability.TOOLS: tools.lists_tools,
        Capability.REASONING: detect_reasoning_format(template.source).trained,
        Capability.FILL_IN_THE_MIDDLE: model.fills_in_the_middle,
    }
    return Description(info, tuple(filter(found.get, found)), source)


def load_chat_model(load: LoadRequest, send: Send, sandbox: Sandbox) -> Loaded:
    model = Model(load.path, load.options)
    config, draft = model.config, _load_draft(load, model)
    runner = Runner(model, load, send, sandbox, draft)
    with_draft = f", with the draft {load.entry.draft}" if draft else ""
    log.info("Loaded %s on %s, n_ctx %d%s", load.name, model.placement, config.n_ctx, with_draft)
    if draft:
        cells = draft.config.kv_tokens
        ram = config.ram.plus(draft.config.ram.at(cells) - RESERVE_BYTES)
        config = replace(config, ram=ram, vram=config.vram.plus(draft.config.vram.at(cells)))
    return runner, config


def _load_draft(load: LoadRequest, target: Model) -> Model | None:
    """A draft model only adds speed, so a problem with it is a warning."""
    if not (load.draft and load.options.speculative):
        return None
    try:
        info = read_model_info(load.draft)
        # The target's KV cache keeps the room that its plan has given it.
        config = target.config
        growth = config.ram.per_token * max(0, config.n_ctx - config.initial_cells)
        free = machine.free_memory() - growth
        if load.options.ram:
            free = min(free, load.options.ram - config.ram.at(config.n_ctx) + RESERVE_BYTES)
        if info.task is not Capability.CHAT or info.state_bytes:
            problem = "it isn't a chat model that can be rewound"
        elif info.min_bytes(KV_TOKENS) > free:
            problem = "it doesn't fit in memory beside it"
        else:
            changes = {"n_ctx": min(KV_TOKENS, info.n_ctx_train), "kv_tokens": KV_TOKENS}
            changes |= {"backend_sampling": False}
            unset = {"lora": (), "mmproj": None, "ram": None, "kv_type": "f16"}
            return Model(load.draft, load.options.model_copy(update={**changes, **unset}))
    except SimonError as error:
        problem = str(error)
    log.warning("%s runs without its draft, %s: %s", load.name, load.entry.draft, problem)
    return None

"""Loading a model's draft model into its process, if the memory has room for it."""

import logging

from simonlm.capabilities import Capability
from simonlm.engine import machine
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import RESERVE_BYTES
from simonlm.errors import SimonError
from simonlm.worker.messages import LoadRequest

log = logging.getLogger(__name__)

KV_TOKENS = 2048
"""The draft model sees only the end of each reply, so its KV cache is small and never grows."""


def load_draft(load: LoadRequest, target: Model) -> Model | None:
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

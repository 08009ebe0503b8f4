"""The functions that check each kind of model, and that load it and give its runner."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from simonlm.capabilities import Capability
from simonlm.chat.sandbox import Sandbox
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.load_plan import LoadPlan, plan_load
from simonlm.engine.llama.reranker import Reranker
from simonlm.engine.memory_plan import ModelInfo
from simonlm.worker.base_runner import BaseRunner, Loaded, Send
from simonlm.worker.chat_loading import describe_chat_model, load_chat_model
from simonlm.worker.embedding import describe_encoder, load_encoder
from simonlm.worker.messages import Description, LoadRequest


@dataclass(frozen=True)
class Loader:
    describe: Callable[[Path, ModelInfo, str | None], Description]
    """Checks that the GGUF can run, without loading its weights. It gets the user's template."""
    load: Callable[[LoadPlan, LoadRequest, Send, Sandbox], BaseRunner]


LOADERS = {
    Capability.CHAT: Loader(describe_chat_model, load_chat_model),
    Capability.EMBEDDINGS: Loader(describe_encoder, partial(load_encoder, Embedder)),
    Capability.RERANKING: Loader(describe_encoder, partial(load_encoder, Reranker)),
}


def load_runner(load: LoadRequest, send: Send, sandbox: Sandbox) -> Loaded:
    plan = plan_load(load.path, load.options, load.draft if load.options.speculative else None)
    return LOADERS[plan.info.task].load(plan, load, send, sandbox), plan.config

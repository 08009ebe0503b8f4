"""The function that loads each kind of model, and gives its runner."""

from collections.abc import Callable
from functools import partial

from simonlm.capabilities import Capability
from simonlm.chat.sandbox import Sandbox
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.header import read_model_info
from simonlm.engine.llama.reranker import Reranker
from simonlm.worker.base_runner import Loaded, Send
from simonlm.worker.chat_loading import load_chat_model
from simonlm.worker.embedding import load_encoder
from simonlm.worker.messages import LoadRequest

LOADERS: dict[Capability, Callable[[LoadRequest, Send, Sandbox], Loaded]] = {
    Capability.CHAT: load_chat_model,
    Capability.EMBEDDINGS: partial(load_encoder, Embedder),
    Capability.RERANKING: partial(load_encoder, Reranker),
}


def load_runner(load: LoadRequest, send: Send, sandbox: Sandbox) -> Loaded:
    return LOADERS[read_model_info(load.path).task](load, send, sandbox)

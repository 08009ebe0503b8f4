"""Loading a model into this process, with the runner for its kind."""

import logging
from collections.abc import Callable
from dataclasses import replace

from simonlm.chat.sandbox import Sandbox
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.model import Model
from simonlm.engine.memory_plan import EngineConfig
from simonlm.worker.embedding import EmbeddingRunner
from simonlm.worker.messages import Heartbeat, LoadRequest, StepOutputs
from simonlm.worker.runner import Runner

log = logging.getLogger(__name__)

AnyRunner = Runner | EmbeddingRunner


def load_runner(
    load: LoadRequest, send: Callable[[StepOutputs | Heartbeat], None], sandbox: Sandbox
) -> tuple[AnyRunner, EngineConfig]:
    model: Model | Embedder
    runner: AnyRunner
    if load.embeds:
        model = Embedder(load.path, load.options)
        runner, n_ctx = EmbeddingRunner(model, load.name, send), model.n_ctx
    else:
        model = Model(load.path, load.options)
        runner, n_ctx = Runner(model, load, send, sandbox), model.config.n_ctx
    log.info("Loaded %s on %s, n_ctx %d", load.name, model.placement, n_ctx)
    config = model.config
    ram = replace(config.ram, fixed=config.ram.fixed + model.second_layout)
    return runner, replace(config, n_ctx=n_ctx, ram=ram)

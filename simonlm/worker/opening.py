"""Loading a model into this process, with the runner for its kind."""

import logging
from collections.abc import Callable
from dataclasses import replace

from simonlm.chat.guard import Guard
from simonlm.engine.llama.embedder import Embedder
from simonlm.engine.llama.model import Model
from simonlm.worker.embedding import EmbeddingRunner
from simonlm.worker.messages import Load, Loaded, Pulse, Step
from simonlm.worker.runner import Runner

log = logging.getLogger(__name__)

AnyRunner = Runner | EmbeddingRunner


def open_runner(
    load: Load, send: Callable[[Step | Pulse], None], guard: Guard
) -> tuple[AnyRunner, Loaded]:
    model: Model | Embedder
    runner: AnyRunner
    if load.embeds:
        model = Embedder(load.path, load.wishes)
        runner, n_ctx = EmbeddingRunner(model, load.name, send), model.n_ctx
    else:
        model = Model(load.path, load.wishes)
        runner, n_ctx = Runner(model, load, send, guard), model.sizes.n_ctx
    log.info("Loaded %s on %s, n_ctx %d", load.name, model.placement, n_ctx)
    sizes = model.sizes
    ram = replace(sizes.ram, fixed=sizes.ram.fixed + model.second_layout)
    return runner, Loaded(n_ctx, sizes.parallel, sizes.on_gpu, ram, sizes.vram)

"""The time that grammar masking adds to a decode step. Measured in process, to avoid HTTP noise."""

import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from bench import material
from simonlm.chat.input_processor import ChatConfig, InputProcessor
from simonlm.engine.backend import LogitsRow, SequenceInput
from simonlm.engine.engine import Engine
from simonlm.engine.llama.load_plan import plan_load
from simonlm.engine.llama.model import Model
from simonlm.engine.options import EngineOptions
from simonlm.request import ChatRequest, Message, Sampling, Schema

TARGET_PERCENT = 3


def run(path: Path, rounds: int) -> None:
    model = Model(plan_load(path, EngineOptions()))
    sampling = Sampling(temperature=0.6, top_k=20, top_p=0.95, seed=1)
    chat = InputProcessor(
        ChatConfig(path.stem, model.config.n_ctx, model.template, sampling), model.vocabulary
    )
    decode, decoding = model.context.decode, []

    def timed(runs: Sequence[SequenceInput]) -> Sequence[LogitsRow]:
        began = time.perf_counter()
        rows = decode(runs)
        decoding.append(time.perf_counter() - began)
        return rows

    model.context.decode = timed
    # With no drafts and no jump-forward, every token is checked by the grammar in its own step.
    plain_steps = EngineOptions(speculative=False, force_tokens=False)
    engine = Engine(model.context, model.vocabulary, model.config, plain_steps)

    def overhead_percent(number: int, schema: Schema | None) -> float:
        """The part of the reply's steps that is spent outside llama.cpp, in percent."""
        messages = (Message("user", f"Extract the order as JSON.\n{material.order(number)}"),)
        request = ChatRequest(messages, think=False, schema=schema, max_tokens=64)
        engine.submit(chat.prepare(number, request).job)
        while not engine.step():
            pass
        decoding.clear()
        began = time.perf_counter()
        while engine.busy:
            engine.step()
        return 100 * (1 - sum(decoding) / (time.perf_counter() - began))

    pairs = [
        (overhead_percent(n, None), overhead_percent(n, Schema(material.ORDER)))
        for n in range(rounds)
    ]
    free, masked = map(median, zip(*pairs, strict=True))
    verdict = f"under {TARGET_PERCENT}%" + ("" if masked - free < TARGET_PERCENT else ", missed")
    print(
        "| A step outside llama.cpp | With a schema | The mask | Target |",
        "| --- " * 4 + "|",
        sep="\n",
    )
    print(f"| {free:.2f}% | {masked:.2f}% | {masked - free:.2f}% | {verdict} |\n", flush=True)
    model.close()

"""Running the prompts of one `/v1/completions` request together, as the choices of one reply."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import aclosing
from dataclasses import astuple, replace

from simonlm.errors import BadRequest
from simonlm.events import Done, Event, Events, Finished, Started, Text, Timings, Usage, Waiting
from simonlm.request import ChatRequest, Raw

MAX_RUNNING = 8
"""The other prompts wait here, so that a long list doesn't fill the model's queue."""


async def batched(
    chat: Callable[[ChatRequest], Events],
    prompts: Sequence[Raw],
    at_once: int,
    request: ChatRequest,
) -> Events:
    """As in OpenAI's API, prompt `i` has the `n` choices from index `i * n` on."""
    outputs = asyncio.Queue[Event | Exception](maxsize=1)
    waiting = iter(enumerate(prompts))
    dones: list[Done] = []

    async def run_prompts(model: str | None) -> None:
        try:
            for index, raw in waiting:
                async with aclosing(chat(replace(request, prompt=raw, model=model))) as events:
                    async for event in events:
                        if isinstance(event, Text | Finished):
                            event = replace(event, choice=index * request.n + event.choice)
                        await outputs.put(event)
                        if isinstance(event, Started):
                            model = event.model
        except BadRequest as error:
            error.args = (f"for `prompt[{index}]`, {error}",)
            await outputs.put(error)
        except Exception as error:
            await outputs.put(error)

    # The first prompt goes alone until a route has chosen its model, which all the others get.
    runners = [asyncio.create_task(run_prompts(request.model))]
    started = False
    try:
        while len(dones) < len(prompts):
            event = await outputs.get()
            if isinstance(event, Exception):
                raise event
            if isinstance(event, Done):
                dones.append(event)
            elif not isinstance(event, Waiting | Started):
                yield event
            elif not started:
                yield event
                if isinstance(event, Started):
                    started = True
                    more = (run_prompts(event.model) for _ in range(at_once - 1))
                    runners += map(asyncio.create_task, more)
        yield _total(dones)
    finally:
        for runner in runners:
            runner.cancel()
        await asyncio.wait(runners)


def _total(dones: list[Done]) -> Done:
    usage = Usage(*map(sum, zip(*(astuple(done.usage) for done in dones), strict=True)))
    timings = [done.timings for done in dones]
    summed = Timings(*map(sum, zip(*map(astuple, timings), strict=True)))
    total = replace(
        summed,
        queue_ms=min(each.queue_ms for each in timings),
        first_token_ms=min(each.first_token_ms for each in timings),
        total_ms=max(each.total_ms for each in timings),
    )
    return Done(usage, total, tuple(dict.fromkeys(w for done in dones for w in done.warnings)))

"""A whole request through chat/ and the engine, with a script in place of the model."""

import numpy as np

from simonlm.api.openai.chat_request import ChatBody
from simonlm.chat.chat import Chat, Profile
from simonlm.engine.engine import Engine
from simonlm.engine.sizing import Sizes
from simonlm.events import Done, Finished, Reasoning, Text
from simonlm.request import Sampling
from tests.support.scripted import ScriptedContext


def chat_for(template, vocabulary, n_ctx=8192, **profile):
    return Chat(Profile("test", n_ctx, template, Sampling(temperature=0), **profile), vocabulary)


def prepare(chat, messages="Hi", **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return chat.prepare(0, ChatBody.model_validate({"messages": messages, **fields}).to_request())


def prompt_text(reply, vocabulary):
    return b"".join(map(vocabulary.piece, reply.job.prompt)).decode()


class Outcome:
    def __init__(self, events):
        self.events = events
        self.reasoning = "".join(e.text for e in events if isinstance(e, Reasoning))
        self.text = "".join(e.text for e in events if isinstance(e, Text))
        (self.reason,) = (e.reason for e in events if isinstance(e, Finished))
        (self.done,) = (e for e in events if isinstance(e, Done))


def answer(reply, vocabulary, script):
    """`script` maps the tokens written so far to the next logits."""
    start = len(reply.job.prompt)
    context = ScriptedContext(lambda tokens: script(tokens[start:]), cells=2**16)
    context.max_batch = 4096
    engine = Engine(context, vocabulary, Sizes(2**16, 2**16, 2**16, 1))
    engine.submit(reply.job)
    events = []
    while engine.busy:
        events += [event for output in engine.step() for event in reply.read(output)]
    return Outcome(events)


def saying(text, vocabulary):
    """A model that wants to write `text` and end. Stopped, it goes for a shorter piece of it."""
    wanted = text.encode()

    def script(written):
        so_far = b"".join(map(vocabulary.piece, written))
        logits = np.zeros(vocabulary.size, np.float32)
        logits[min(vocabulary.ends)] = 1
        if wanted.startswith(so_far) and (rest := wanted[len(so_far) :]):
            logits[_prefix_tokens(rest, vocabulary)] = 10
            if whole := vocabulary.encode(rest.decode(errors="ignore"), continuing=True):
                logits[whole[0]] += 10 * rest.startswith(vocabulary.piece(whole[0]))
        return logits

    return script


_ids = {}


def _prefix_tokens(data, vocabulary):
    if vocabulary not in _ids:
        _ids[vocabulary] = {vocabulary.piece(token): token for token in range(vocabulary.size)}
    return [_ids[vocabulary][data[:n]] for n in range(1, 32) if data[:n] in _ids[vocabulary]]

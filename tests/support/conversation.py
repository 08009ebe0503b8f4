"""Running a whole request through chat/ and the engine, with a script in place of the model."""

import numpy as np

from simonlm.api.openai.chat_request import ChatBody
from simonlm.chat.input_processor import ChatConfig, InputProcessor
from simonlm.engine.engine import Engine
from simonlm.engine.memory_plan import EngineConfig
from simonlm.events import CallArguments, CallStarted, Finished, Reasoning, Text
from simonlm.request import ChatRequest, Message, Raw, Sampling
from tests.support.jobs import cheap_drafts
from tests.support.scripted import ScriptedContext


def chat_for(template, vocabulary, n_ctx=8192, **config):
    return InputProcessor(
        ChatConfig("test", n_ctx, template, Sampling(temperature=0), **config), vocabulary
    )


def prepare(chat, messages="Hi", **fields):
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return chat.prepare(0, ChatBody.model_validate({"messages": messages, **fields}).to_request())


def prepare_request(chat, messages="Hi", **fields):
    """As `prepare`, from the fields of a ChatRequest rather than of a JSON body."""
    if isinstance(messages, str):
        messages = [Message("user", messages)]
    prompt = messages if isinstance(messages, Raw) else tuple(messages)
    return chat.prepare(0, ChatRequest(prompt, **fields))


def tool(name, properties=None, required=None, **more):
    parameters = {"type": "object", "properties": properties or {}}
    parameters["required"] = list(properties or {}) if required is None else required
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def called(*calls, content=None):
    """An assistant's message, from calls given as (id, name, arguments)."""
    functions = [{"id": id, "function": {"name": n, "arguments": a}} for id, n, a in calls]
    return {"role": "assistant", "content": content, "tool_calls": functions}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def json_format(schema, strict=False):
    return {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": strict}}


def prompt_text(reply, vocabulary):
    return b"".join(map(vocabulary.piece, reply.job.prompt)).decode()


class Outcome:
    def __init__(self, events, steps=0):
        self.events, self.steps = events, steps
        self.reasoning = "".join(e.text for e in events if isinstance(e, Reasoning))
        self.text = "".join(e.text for e in events if isinstance(e, Text))
        (self.reason,) = (e.reason for e in events if isinstance(e, Finished))
        self.done = events[-1]
        self.calls = [
            (call.name, "".join(e.text for e in events if _adds_to(call, e)))
            for call in events
            if isinstance(call, CallStarted)
        ]


def _adds_to(call, event):
    return isinstance(event, CallArguments) and event.index == call.index


def answer(reply, vocabulary, script, memory="full"):
    """Generate the reply. `script` maps the tokens written so far to the next logits."""
    start = len(reply.job.prompt)
    context = ScriptedContext(lambda tokens: script(tokens[start:]), cells=2**16, memory=memory)
    context.max_batch = 4096
    engine = cheap_drafts(Engine(context, vocabulary, EngineConfig(2**16, 2**16, 2**16, 1)))
    engine.submit(reply.job)
    events = []
    while engine.busy:
        events += [event for output in engine.step() for event in reply.parse(output)]
    return Outcome([*events, reply.done()], context.steps)


def saying(text, vocabulary):
    """A model that writes `text` and ends. If a token is masked, it picks a shorter one."""
    target = text.encode()

    def script(written):
        so_far = b"".join(map(vocabulary.piece, written))
        logits = np.zeros(vocabulary.size, np.float32)
        logits[min(vocabulary.eog_tokens)] = 1
        if target.startswith(so_far) and (rest := target[len(so_far) :]):
            logits[_prefix_tokens(rest, vocabulary)] = 10
            if whole := vocabulary.encode(rest.decode(errors="ignore"), continuing=True):
                logits[whole[0]] += 10 * rest.startswith(vocabulary.piece(whole[0]))
        return logits

    return script


def babbling(seed, vocabulary):
    """A model that writes random tokens, with a bias towards closing brackets and ending."""
    random = np.random.default_rng(seed)
    closers = [vocabulary.encode(text, continuing=True)[0] for text in '"]},']

    def script(written):
        logits = random.random(vocabulary.size, np.float32)
        logits[[*closers, *vocabulary.eog_tokens]] += random.random() < 0.4
        return logits

    return script


_ids = {}


def _prefix_tokens(data, vocabulary):
    if vocabulary not in _ids:
        _ids[vocabulary] = {vocabulary.piece(token): token for token in range(vocabulary.size)}
    return [_ids[vocabulary][data[:n]] for n in range(1, 32) if data[:n] in _ids[vocabulary]]

"""A ChatRequest as a request body. It has only what was asked, which a strict server wants."""

import json
import re

from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Json, Message, Tool, ToolChoice

MARKER_START = re.compile(r"(?<=<)(?=\S)|(?<=\[)(?=/?[A-Z_]{3})")


def body_of(request: ChatRequest, model: str) -> Json:
    switch = {} if request.think is None else {"enable_thinking": request.think}
    body: Json = {
        "model": model,
        "messages": [_message(message) for message in request.messages],
        "stream": True,
        "stream_options": {"include_usage": True},
        **vars(request.sampling),
        "repeat_penalty": request.sampling.repetition_penalty,  # llama-server's name
        "max_tokens": request.max_tokens,
        "n": request.n if request.n > 1 else None,
        "stop": request.stop or None,
        "logprobs": request.logprobs is not None or None,
        "top_logprobs": request.logprobs or None,
        "ignore_eos": request.ignore_eos or None,
        "reasoning_effort": request.effort,
        "thinking_budget_tokens": request.thinking_budget,
        "chat_template_kwargs": {**request.template_kwargs, **switch} or None,
        "truncation": "auto" if request.truncate else None,
        "cache_salt": request.cache_salt or None,
    }
    if raw := request.raw:
        if request.logprobs is not None:
            raise BadRequest(
                "an upstream's `logprobs` reach us only in chat; leave it out", "logprobs"
            )
        chat_only = (
            "messages",
            "reasoning_effort",
            "thinking_budget_tokens",
            "chat_template_kwargs",
        )
        body |= dict.fromkeys(chat_only) | {"prompt": raw.prompt, "suffix": raw.suffix or None}
    if request.prediction:
        body["prediction"] = {"type": "content", "content": request.prediction}
    if schema := request.schema:
        named = {"name": "reply", "schema": schema.body, "strict": schema.strict}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if request.tools:
        body |= _tools(request.tools, request.tool_choice)
    return {key: value for key, value in body.items() if value is not None}


def _message(message: Message) -> Json:
    # Most servers would read a control token in the web's text as one. A space breaks it.
    wire: Json = {
        "role": message.role,
        "content": message.content + MARKER_START.sub(" ", message.quoted),
    }
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    if message.role == "tool":
        wire["tool_call_id"] = message.call_id
    if message.calls:
        wire["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in message.calls
        ]
    return wire


def _tools(tools: tuple[Tool, ...], choice: ToolChoice) -> Json:
    """A choice of names is put as a shorter list, since llama-server ignores a named choice."""
    functions = [
        {"name": tool.name, "description": tool.description, "parameters": tool.parameters.body}
        | ({"strict": True} if tool.parameters.strict else {})
        for tool in tools
        if tool.name in (choice.names or [tool.name])
    ]
    return {
        "tools": [{"type": "function", "function": function} for function in functions],
        "tool_choice": choice.mode,
        "parallel_tool_calls": choice.parallel,
    }

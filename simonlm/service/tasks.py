"""Builds a ChatRequest from a task in `models.toml` and the inputs that a client sends."""

import json
from collections.abc import Mapping

from simonlm.catalogue.entries import INPUTS, TaskEntry
from simonlm.errors import UnknownTask
from simonlm.request import ChatRequest, Message, Sampling, Schema


def task_named(name: str, tasks: Mapping[str, TaskEntry]) -> TaskEntry:
    if name not in tasks:
        raise UnknownTask(f"there is no task {name!r:.200}; use one of: {', '.join(tasks)}")
    return tasks[name]


def task_request(
    task: TaskEntry, inputs: object, sampling: Sampling, max_tokens: int | None
) -> ChatRequest:
    text = inputs if isinstance(inputs, str) else json.dumps(inputs, ensure_ascii=False)
    messages = Message("system", task.system), Message("user", task.prompt.replace(INPUTS, text))
    return ChatRequest(
        prompt=messages if task.system else messages[1:],
        model=task.model,
        sampling=sampling.over(task.sampling),
        max_tokens=max_tokens or task.max_tokens,
        think=task.think,
        schema=None if task.json_schema is None else Schema(task.json_schema),
    )

"""The events of a reply with reasoning, text and a tool call, for tests without a model."""

import json

from simonlm import events

REPLY_EVENTS = [
    events.Started("m", 9),
    events.Reasoning(0, "Hm."),
    events.Text(0, "Yes."),
    events.CallStarted(0, 0, "call_1", "files__edit"),
    events.CallArguments(0, 0, '{"input": "a\\nb"}'),
    events.Finished(0, "tool_calls"),
    events.Done(events.Usage(9, 4, 7, 2), events.Timings(4, 5, 0, 0, 0, 1, 2, 3), ()),
]


def parse_sse(stream):
    """Parse an SSE stream, and check that each `event:` line matches the `type` in its data."""
    found = []
    for name, data in (block.split("\n") for block in stream.decode().split("\n\n")[:-1]):
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found

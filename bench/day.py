"""A replay of a desktop assistant's day. Its figure is the sum of the waits for whole replies."""

import random
from typing import Any

from bench import limits, material, prompts
from bench.client import Body, Reply, ask, body, span
from bench.servers import Server

SYSTEM_TOKENS = 800
COMMAND: dict[str, Any] = {
    "type": "object",
    "properties": {
        "action": {"enum": ["set_timer", "open_app", "add_reminder", "play_music"]},
        "subject": {"type": "string", "maxLength": 40},
        "minutes_from_now": {"type": "integer", "minimum": 0, "maximum": 1440},
    },
    "required": ["action", "subject", "minutes_from_now"],
    "additionalProperties": False,
}
COMMAND_FORMAT = {"type": "json_schema", "json_schema": {"name": "command", "schema": COMMAND}}
COMMANDS = [
    "Set a timer for twelve minutes for the pasta.",
    "Open the calendar.",
    "Remind me in an hour to water the tomatoes.",
    "Play something quiet on the piano.",
    "In twenty minutes, remind me to call the garage.",
]
QUICK_QUESTIONS = [
    "How many grams are in an ounce?",
    "What is the capital of Slovenia?",
    "Which is longer, a mile or a nautical mile?",
    "How long does an egg take to boil hard?",
    "What does the Latin phrase ad hoc mean?",
    "Which planet is closest to the sun?",
]
DRAFTS = [
    "Thanks for sending the floor plans so quickly. We looked at them last nite and we both think "
    "the kitchen would work better on the south side, were it gets the morning sun. Could you tell "
    "us wether moving it changes the price, and if the work can still begin in the first week of "
    "May? We are away untill the ninth.",
    "The choir meets again on Tuesday, in the small hall this time because the large one is being "
    "painted. Please bring you're own copy of the music, as we have no spares left. We will start "
    "with the peice that gave us trouble last week, and if their is time we will look at the two "
    "new songs for the summer concert.",
    "I am writing about the bicycle that I left with you for repair on the third of this month. I "
    "was told it would be ready in five days, but I have herd nothing since, and no one answers "
    "the phone. Please let me know weather the parts have arived and when I can expect to collect "
    "it, as I need it for work.",
]


class Day:
    """The workload. It keeps the last replay's replies, since its limit depends on them."""

    def __init__(self) -> None:
        self._replies: list[Reply] = []

    def measure(self, server: Server, number: int) -> float:
        self._replies = replay(server, number)
        waits = [span([reply]) for reply in self._replies]
        print(f"  The day's waits, {server.name}:", *(f"{wait:.1f}" for wait in waits), flush=True)
        return sum(waits)

    def limit(self, server: Server) -> float:
        """The last replay's seconds, with prefill at peak compute and decode at peak bandwidth.

        It takes that replay's cache hits and accepted drafts, and counts no time for drafting.
        """
        prefilled = sum(reply.evaluated for reply in self._replies)
        steps = sum(map(_decode_steps, self._replies))
        print(f"  The day's work, {server.name}: {prefilled} tokens prefilled, {steps} steps")
        token_ms, step_ms = limits.prefill_ms(server.model), limits.decode_ms(server.model)
        return (prefilled * token_ms + steps * step_ms) / 1000 if token_ms else 0


def _decode_steps(reply: Reply) -> int:
    """The first token comes from the prefill, and drafted and forced ones need no step."""
    timings = reply.last_chunk["timings"]
    return max(0, int(reply.written - 1 - timings["accepted_tokens"] - timings["forced_tokens"]))


def replay(server: Server, number: int) -> list[Reply]:
    """After each request the server gets time to fall idle, as a real user would give it."""
    replies = []

    def wait_for(request: Body) -> str:
        replies.append(ask(server, request))
        server.settle()
        return replies[-1].text

    def command(index: int) -> None:
        rules = prompts.handbook(f"day {number}", SYSTEM_TOKENS)
        system = f"{rules}\nTurn the request into a JSON command. The time is {9 + 2 * index}:15."
        text = COMMANDS[(number + index) % len(COMMANDS)]
        wait_for(body(text, system, response_format=COMMAND_FORMAT, temperature=0, max_tokens=80))

    def free_text(tokens: int) -> Body:
        """Every server writes the same number of tokens."""
        return {"max_tokens": tokens, "ignore_eos": True}

    def quick_question(index: int) -> None:
        question = QUICK_QUESTIONS[(2 * number + index) % len(QUICK_QUESTIONS)]
        wait_for(body(question, "Answer briefly.", **free_text(12)))

    command(0)
    quick_question(0)
    wait_for(body(letter(number), "Summarise the letter.", **free_text(48)))
    command(1)
    instruction = "Correct the spelling. Reply with the corrected text only."
    wait_for(body(DRAFTS[number % len(DRAFTS)], instruction, temperature=0, max_tokens=90))

    question, follow_up = material.QUESTIONS[number % len(material.QUESTIONS)]
    chat: list[Body] = []
    for turn in (question, follow_up, "Say that again, more simply."):
        chat.append({"role": "user", "content": turn})
        answer = wait_for(body("", **free_text(40)) | {"messages": chat})
        chat.append({"role": "assistant", "content": answer})
        if turn == question:
            wait_for(body(f"{question}\n\n{answer}", "Give this chat a title.", **free_text(8)))

    quick_question(1)
    server.restart()
    command(2)
    return replies


def letter(number: int) -> str:
    """About 500 tokens that no earlier request began with."""
    rng = random.Random(number)
    paragraphs = [
        f"About order {rng.randrange(10**5)}: {material.order(100 * number + n)}" for n in range(9)
    ]
    return "\n\n".join(["Dear colleague, here is this week's post.", *paragraphs, "Best wishes."])

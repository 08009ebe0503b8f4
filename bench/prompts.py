"""Prompts for the workloads. A round's number picks them, so that no round repeats another."""

import random

TOPICS = [
    "a lighthouse keeper's last night on duty",
    "why bread rises",
    "the first day of spring in a mountain village",
    "how a river shapes a valley",
    "a chess game between two old friends",
    "what makes a good map",
    "a train that arrives a day early",
    "the life of a honey bee",
    "an argument about the best way to make tea",
    "how glass is made",
    "a market at dawn",
]
_TEAMS = ["billing", "shipping", "returns", "warranty", "accounts", "repairs", "wholesale"]
_CASES = [
    "a parcel arrives damaged",
    "an invoice shows the wrong address",
    "a customer forgets a password",
    "a payment is taken twice",
    "a part is out of stock",
    "a courier misses the agreed day",
    "a discount code is refused",
]
_STEPS = [
    "ask for the order number",
    "offer a replacement",
    "confirm the details in writing",
    "apologise once and explain the delay",
    "open a ticket",
    "check the purchase date",
]


def topic(number: int) -> str:
    return TOPICS[number % len(TOPICS)]


def handbook(seed: str, tokens: int) -> str:
    """A system prompt of about `tokens` tokens. Different seeds share no prefix."""
    rng = random.Random(seed)
    rules = (
        f"{number}. If {rng.choice(_CASES)}, {rng.choice(_STEPS)} and tell the "
        f"{rng.choice(_TEAMS)} team within {rng.randint(2, 72)} hours."
        for number in range(1, tokens // 24 + 1)
    )
    heading = f"{rng.randrange(10**6)} is your desk's number. Follow these rules.\n"
    return heading + "\n".join(rules)

"""What a model can do, and the refusal of a request that needs something else."""

from dataclasses import dataclass
from enum import StrEnum

from simonlm.errors import BadRequest


class Capability(StrEnum):
    """A model has one of `TASKS`. A chat model may also have any of the rest."""

    CHAT = "chat"
    EMBEDDINGS = "embeddings"
    RERANKING = "reranking"
    TOOLS = "tools"
    """The chat template has a tool format. A model without one is given ours."""
    REASONING = "reasoning"
    FILL_IN_THE_MIDDLE = "fill-in-the-middle"
    VISION = "vision"


@dataclass(frozen=True)
class Task:
    route: str
    """The route that answers a request which names no model."""
    does: str
    does_not: str
    example: str


TASKS = {
    Capability.CHAT: Task("default", "chats", "can't chat", "a chat model"),
    Capability.RERANKING: Task(
        "rerank", "reranks", "is no reranker", "a reranker, such as ms-marco-minilm-l6-v2"
    ),
    Capability.EMBEDDINGS: Task(
        "embeddings",
        "makes embeddings",
        "makes no embeddings",
        "an embedding model, such as all-minilm-l6-v2",
    ),
}


def wrong_task(model: str, task: Capability, needed: Capability) -> BadRequest:
    problem = f"{model} {TASKS[needed].does_not}, and only {TASKS[task].does}"
    return BadRequest(f"{problem}; name {TASKS[needed].example}", "model")

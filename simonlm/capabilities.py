"""What a model can do, and the refusal of a request that needs something else."""

from dataclasses import dataclass
from enum import StrEnum

from simonlm.errors import BadRequest, NoVision, SimonError


class Capability(StrEnum):
    """A model has one task, a key of `MODEL_KINDS`. A chat model may also have any of the rest."""

    CHAT = "chat"
    EMBEDDINGS = "embeddings"
    RERANKING = "reranking"
    TRANSCRIPTION = "transcription"
    SPEECH = "speech"
    TOOLS = "tools"
    """The chat template has a tool format. A model without one is given ours."""
    REASONING = "reasoning"
    FILL_IN_THE_MIDDLE = "fill-in-the-middle"
    VISION = "vision"


@dataclass(frozen=True)
class ModelKind:
    route: str
    """The route that answers a request which names no model."""
    does: str
    does_not: str
    example: str
    architectures: tuple[str, ...] = ()
    """A GGUF whose architecture contains one of these has this task, and no KV cache."""
    other_names: tuple[str, ...] = ()
    """OpenAI's names for such a model. They stand for `route`, unless the user has taken them."""
    extra: str = ""
    """The optional part of the install that runs it."""
    uses_gpu: bool = True


MODEL_KINDS = {
    Capability.CHAT: ModelKind("default", "chats", "can't chat", "a chat model"),
    Capability.RERANKING: ModelKind(
        "rerank", "reranks", "is no reranker", "a reranker, such as ms-marco-minilm-l6-v2"
    ),
    Capability.EMBEDDINGS: ModelKind(
        "embeddings",
        "makes embeddings",
        "makes no embeddings",
        "an embedding model, such as all-minilm-l6-v2",
        architectures=("bert",),
    ),
    Capability.TRANSCRIPTION: ModelKind(
        "transcription",
        "transcribes",
        "can't transcribe",
        "a transcription model, such as whisper-small",
        architectures=("whisper", "parakeet", "canary", "moonshine", "sensevoice", "gigaam"),
        other_names=(
            *("whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"),
            *("gpt-transcribe", "gpt-live-transcribe"),
        ),
        extra="speech",
        uses_gpu=False,
    ),
    Capability.SPEECH: ModelKind(
        "speech",
        "speaks",
        "can't speak",
        "a voice, such as piper-ljspeech",
        other_names=("tts-1", "tts-1-hd", "gpt-4o-mini-tts", "gpt-4o-mini-tts-2025-12-15"),
        extra="speech",
        uses_gpu=False,
    ),
}


def task_of_architecture(architecture: str) -> Capability:
    """llama.cpp keeps adding chat architectures, so chat has all that no other kind claims."""
    for task, kind in MODEL_KINDS.items():
        if any(name in architecture for name in kind.architectures):
            return task
    return Capability.CHAT


def wrong_task(model: str, task: Capability, needed: Capability) -> BadRequest:
    problem = f"{model} {MODEL_KINDS[needed].does_not}, and only {MODEL_KINDS[task].does}"
    return BadRequest(f"{problem}; name {MODEL_KINDS[needed].example}", "model")


def no_vision(model: str) -> NoVision:
    """A SimonLM that has this server as its upstream knows the refusal by these words."""
    return NoVision(f"{model} can't see images")


class NoHearing(SimonError):
    """The model can't take a chat's recordings, so service/hearing.py gives it transcripts.

    This is no `BadRequest`, which would turn an earlier message's recording into a placeholder.
    """

    status, code = BadRequest.status, BadRequest.code

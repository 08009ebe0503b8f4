"""The body and the reply of `POST /v1/embeddings`."""

from typing import Literal

from typing_extensions import TypedDict

from simonlm.api.encoding import Lazy
from simonlm.api.openai.chat_reply import Usage
from simonlm.api.replies import WithWarnings, warnings_field
from simonlm.api.vectors import EmbeddingFields, Vector
from simonlm.queries import Answer, Embedded


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: Lazy[Vector]


class Embeddings(WithWarnings):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: Usage


class EmbeddingsBody(EmbeddingFields):
    def reply(self, answer: Answer[Embedded]) -> Embeddings:
        data = [
            Embedding(object="embedding", index=index, embedding=vector)
            for index, vector in enumerate(self.vectors(answer))
        ]
        usage = Usage(prompt_tokens=answer.value.tokens, total_tokens=answer.value.tokens)
        reply = Embeddings(object="list", model=answer.model, data=data, usage=usage)
        return {**reply, **warnings_field(answer)}

"""The body and the reply of `POST /v1/embeddings`."""

from simonlm.api.vectors import EmbeddingFields
from simonlm.queries import Answer, Embedded
from simonlm.request import Json


class EmbeddingsBody(EmbeddingFields):
    def reply(self, answer: Answer[Embedded]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": vector}
            for index, vector in enumerate(self.vectors(answer))
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], answer.value.tokens)
        return {"object": "list", "model": answer.model, "data": data, "usage": usage}

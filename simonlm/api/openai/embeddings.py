"""The body and the reply of `POST /v1/embeddings`."""

import base64
from functools import partial
from typing import Literal

from pydantic import Field

from simonlm.api.openai.completions import Prompt, prompts_in
from simonlm.api.vectors import LazyVector, Truncate, as_floats, embed_query, shortened
from simonlm.queries import Answer, Embed, Embedded
from simonlm.request import Json
from simonlm.wire import Many, Wire


class EmbeddingsBody(Wire):
    input: Prompt | Many[Prompt]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    truncate: Truncate = False

    def to_query(self) -> Embed:
        return embed_query(prompts_in(self.input), self.truncate)

    def reply(self, answer: Answer) -> Json:
        embedded = answer.value
        assert isinstance(embedded, Embedded)
        data = [
            {"object": "embedding", "index": index, "embedding": partial(self._encoded, vector)}
            for index, vector in enumerate(shortened(embedded.vectors, self.dimensions))
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], embedded.tokens)
        return {"object": "list", "model": answer.model, "data": data, "usage": usage}

    def _encoded(self, vector: LazyVector) -> str | tuple[float, ...]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector()).decode()
        return as_floats(vector)

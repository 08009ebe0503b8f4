"""The body and the reply of `POST /v1/embeddings`."""

import base64
import struct
from functools import partial
from typing import Literal

from pydantic import Field

from simonlm.api.openai.completions import Prompt, prompts_in
from simonlm.errors import BadRequest
from simonlm.queries import Answer, Embed, Embedded
from simonlm.request import Json
from simonlm.wire import Many, Wire

MAX_INPUTS = 2048


class EmbeddingsBody(Wire):
    input: Prompt | Many[Prompt]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)

    def to_query(self) -> Embed:
        inputs = prompts_in(self.input)
        if len(inputs) > MAX_INPUTS:
            raise BadRequest(f"`input` has over {MAX_INPUTS:,} texts; send them in parts", "input")
        if not all(inputs):
            raise BadRequest("`input` is empty, or holds an empty text; leave that out", "input")
        return Embed(tuple(inputs))

    def reply(self, answer: Answer) -> Json:
        embedded = answer.value
        assert isinstance(embedded, Embedded)
        width = len(embedded.vectors[0]) // 4  # A vector is packed float32.
        if self.dimensions not in (None, width):
            problem = f"this model's vectors have {width} `dimensions`, and can't be cut"
            raise BadRequest(f"{problem}; leave it out", "dimensions")
        data = [
            {"object": "embedding", "index": index, "embedding": partial(self._encoded, vector)}
            for index, vector in enumerate(embedded.vectors)
        ]
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], embedded.tokens)
        return {"object": "list", "model": answer.model, "data": data, "usage": usage}

    def _encoded(self, vector: bytes) -> str | tuple[float, ...]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector).decode()
        return struct.unpack(f"<{len(vector) // 4}f", vector)

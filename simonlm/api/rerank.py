"""`POST /v1/rerank`, in Cohere's shape (`documents`) and in TEI's (`texts`)."""

import math
from typing import Annotated, Any

from fastapi import APIRouter, Request
from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.encoding import json_response
from simonlm.api.field_table import RERANKING
from simonlm.api.vectors import MAX_INPUTS, Truncate
from simonlm.errors import BadRequest
from simonlm.queries import Answer, Ranked, Rerank
from simonlm.request import Json
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Many, Wire

UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "truncation_direction": ("Right", "right"),
}
MIN_PROBABILITY = 1e-15


def _as_text(document: Any) -> Any:
    return document.get("text", document) if isinstance(document, dict) else document


Text = Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | dict[str, str])]
Texts = Annotated[Many[Text], Field(max_length=MAX_INPUTS)]


class RerankBody(Wire, extra="allow"):
    query: str = Field(min_length=1)
    documents: Texts | None = None
    texts: Texts | None = None
    model: str | None = None
    top_n: int | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    truncate: Truncate | None = None
    max_tokens_per_doc: int | None = Field(None, ge=1)
    return_documents: bool = Field(
        False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    raw_scores: bool = False

    def to_query(self) -> Rerank:
        RERANKING.check(self.model_extra)
        if not (documents := self.documents or self.texts):
            raise BadRequest("`documents` is missing or empty; add the texts to rank", "documents")
        # By default Cohere cuts a long document, and TEI refuses it.
        truncate = bool(self.documents) if self.truncate is None else self.truncate
        return Rerank(
            self.query,
            tuple(documents),
            truncate,
            self.max_tokens_per_doc,
            "documents" if self.documents else "texts",
        )

    def reply(self, query: Rerank, answer: Answer) -> Json | list[Json]:
        ranked = answer.value
        assert isinstance(ranked, Ranked)
        order = sorted(range(len(ranked.scores)), key=lambda index: -ranked.scores[index])
        results = []
        for index in order[: self.top_n]:
            score = _logit(ranked.scores[index]) if self.raw_scores else ranked.scores[index]
            result: Json = {"index": index, "relevance_score" if self.documents else "score": score}
            if self.return_documents:
                text = query.documents[index]
                result |= {"document": {"text": text}} if self.documents else {"text": text}
            results.append(result)
        if not self.documents:
            return results
        usage = dict.fromkeys(["prompt_tokens", "total_tokens"], ranked.tokens)
        body = {"object": "list", "model": answer.model, "results": results, "usage": usage}
        return body | replies.warnings_field(answer)


def rerank_routes(service: Service, settings: Settings) -> APIRouter:
    router = APIRouter(tags=["Retrieval"])

    @router.post("/rerank", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/v1/rerank", **openapi.describe(openapi.Ranking | list[Json], RerankBody))
    async def rerank(http: Request) -> Response:
        """The documents by their relevance to the query, best first."""
        body, query = await read_body(http, RerankBody, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        # TEI's reply is a bare list, with no place for warnings.
        return json_response(body.reply(query, answer), replies.warnings_header(answer))

    return router


def _logit(probability: float) -> float:
    return math.log(max(probability, MIN_PROBABILITY) / max(1 - probability, MIN_PROBABILITY))

"""`POST /v1/rerank`, in Cohere's shape (`documents`) and in TEI's (`texts`)."""

import math
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import AliasChoices, BeforeValidator, Field
from starlette.responses import Response

from simonlm.api import openapi, replies
from simonlm.api.body import read_body
from simonlm.api.encoding import json_response
from simonlm.api.field_table import RERANKING
from simonlm.api.vectors import MAX_INPUTS, EncoderFields, as_text
from simonlm.errors import BadRequest
from simonlm.queries import Answer, Ranked, Rerank
from simonlm.request import Json
from simonlm.service.service import Service
from simonlm.settings import Settings
from simonlm.wire import Many

MIN_PROBABILITY = 1e-15


def _as_list(given: object) -> object:
    """vLLM takes a lone document without its list."""
    return [given] if isinstance(given, str) else given


Text = Annotated[str, BeforeValidator(as_text, json_schema_input_type=str | dict[str, str])]
Texts = Annotated[Many[Text], Field(max_length=MAX_INPUTS), BeforeValidator(_as_list)]


class RerankBody(EncoderFields):
    query: Text = Field(min_length=1)
    documents: Texts | None = None
    texts: Texts | None = None
    top_n: int = Field(0, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    score_threshold: float | None = None
    max_tokens_per_doc: int = Field(0, ge=0)
    max_tokens_per_query: int = Field(0, ge=0)
    return_documents: bool = Field(
        False, validation_alias=AliasChoices("return_documents", "return_text")
    )
    raw_scores: bool = False
    use_activation: bool = Field(
        True, validation_alias=AliasChoices("use_activation", "activation", "normalize")
    )

    def to_query(self) -> Rerank:
        warnings = self.warnings(RERANKING)
        if not (documents := self.documents or self.texts):
            raise BadRequest("`documents` is missing or empty; add the texts to rank", "documents")
        if self.texts and self.texts != documents:
            warnings += ("`texts` was ignored, since the request has `documents`",)
        return Rerank(
            self.query,
            tuple(documents),
            # By default Cohere cuts a long document, and TEI refuses it.
            self.encoder_options(truncates_by_default=bool(self.documents)),
            max_document_tokens=self.max_tokens_per_doc or None,
            max_query_tokens=self.max_tokens_per_query or None,
            instruction=self.instruction,
            param="documents" if self.documents else "texts",
            keep_alive=self.keep_alive,
            warnings=warnings,
        )

    def reply(self, query: Rerank, answer: Answer[Ranked]) -> Json | list[Json]:
        ranked = answer.value
        order = sorted(range(len(ranked.scores)), key=lambda index: -ranked.scores[index])
        results, is_raw = [], self.raw_scores or not self.use_activation
        for index in order[: self.top_n or None]:
            score = _logit(ranked.scores[index]) if is_raw else ranked.scores[index]
            if self.score_threshold is not None and score < self.score_threshold:
                break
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
    @router.post("/reranking", include_in_schema=False)
    @router.post("/v1/reranking", include_in_schema=False)
    @router.post("/v2/rerank", include_in_schema=False)
    @router.post("/v1/rerank", **openapi.describe(openapi.Ranking | list[Json], RerankBody))
    async def rerank(http: Request) -> Response:
        """The documents by their relevance to the query, best first."""
        body, query = await read_body(http, RerankBody, settings, lambda b: (b, b.to_query()))
        answer = await replies.ask(http, query, body.model, service)
        return json_response(body.reply(query, answer), replies.answer_headers(answer))

    return router


def _logit(probability: float) -> float:
    return math.log(max(probability, MIN_PROBABILITY) / max(1 - probability, MIN_PROBABILITY))

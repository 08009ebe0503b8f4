"""A request, with a model's defaults filled in and its caps applied."""

from dataclasses import replace

from simonlm.catalogue.entries import ModelEntry
from simonlm.request import ChatRequest
from simonlm.settings import Settings


def token_cap(entry: ModelEntry, settings: Settings) -> int | None:
    return min(filter(None, (entry.max_tokens_cap, settings.max_tokens)), default=None)


def for_model(request: ChatRequest, entry: ModelEntry, settings: Settings) -> ChatRequest:
    sampling, warnings = request.sampling.over(entry.sampling), request.warnings
    cap = entry.temperature_cap
    if cap is not None and (sampling.temperature or 0) > cap:
        sampling = replace(sampling, temperature=cap)
        if request.sampling.temperature is not None:
            warnings += (f"`temperature` was lowered to {cap:g}, the most that this model allows",)
    if request.think is None:
        request = replace(request, think=False if entry.reasoning_effort == "none" else entry.think)
    if request.think is not False and not request.effort and request.thinking_budget is None:
        effort = None if entry.reasoning_effort == "none" else entry.reasoning_effort
        request = replace(request, effort=effort, thinking_budget=entry.thinking_budget)
    asked = entry.max_tokens if request.max_tokens is None else request.max_tokens
    limits = [limit for limit in (asked, token_cap(entry, settings)) if limit is not None]
    return replace(
        request,
        sampling=sampling,
        max_tokens=min(limits, default=None),
        truncate=entry.overflow == "trim" if request.truncate is None else request.truncate,
        warnings=warnings,
    )

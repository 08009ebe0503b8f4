"""The request fields of llama-server, vLLM and Ollama, and those of our other dialects.

One that maps onto something we have is honoured, unless the dialect's own field says otherwise.
One that would change the reply in a way that we don't offer gets a warning.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictInt, ValidationError

from simonlm.api.fields import SamplingFields, Stops, describe_error, thinking_switch
from simonlm.api.openai.chat_tools import ResponseFormat
from simonlm.errors import BadRequest
from simonlm.request import ChatRequest, Constraint, Effort, Json, Schema
from simonlm.wire import Many, Wire, parse_json

# Each field, with the values at which it changes nothing.
NOT_OFFERED: dict[str, tuple[object, ...]] = {
    # llama-server's
    "adaptive_target": (-1,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "lora": ([],),
    "min_keep": (0, 1),
    "mirostat": (0,),
    "n_indent": (0,),
    "n_probs": (0,),
    "post_sampling_probs": (False,),
    "reasoning_budget_message": ("",),
    "reasoning_format": ("auto", "deepseek"),
    "response_fields": ([],),
    "return_tokens": (False,),
    "samplers": (),
    "t_max_predict_ms": (0, -1),
    "tfs_z": (1,),
    "top_n_sigma": (0, -1),
    "typical_p": (1,),
    "xtc_probability": (0,),
    # vLLM's and SGLang's
    "allowed_token_ids": ([],),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "echo": (False,),
    "guided_whitespace_pattern": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": ([],),
    "lora_path": (),
    "no_stop_trim": (False,),
    "prompt_embeds": (),
    "prompt_logprobs": (),
    "repetition_detection": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "stop_regex": ("", []),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "watermarking": (False,),
    "whitespace_pattern": (),
    "disable_additional_properties": (False,),
    # Ollama's
    "context": ([],),
    "images": ([],),
    "num_ctx": (0,),
    "raw": (False,),
    "template": ("",),
    # OpenRouter's
    "top_a": (0,),
    # Our other dialects'
    "functions": ([],),
    "instructions": ("",),
    "logprobs": (False, 0),
    "n": (1,),
    "n_cmpl": (1,),
    "output_config": ({},),
    "output_format": (),
    "parallel_tool_calls": (True,),
    "previous_response_id": (),
    "reasoning": ({},),
    "suffix": ("",),
    "system": ("", []),
    "text": ({}, {"format": {"type": "text"}}),
    "thinking": ({},),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncation": ("disabled",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
REFUSED_IF_INVALID = frozenset(
    {"grammar", "json_schema", "guided_json", "guided_regex", "guided_choice"}
    | {"min_tokens", "stop_token_ids"}
)
"""Any other field with an invalid value gets a warning, since it may be some third server's."""
BUDGET_NAMES = (
    "thinking_budget",
    "thinking_token_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
)
LIMIT_NAMES = (
    *("max_completion_tokens", "max_output_tokens", "max_tokens"),
    *("max_new_tokens", "n_predict", "num_predict"),
)
SCHEMA_DEPTH = 200
WRAPPER_KEYS = {"type", "name", "description", "schema", "strict"}


def _as_schema(given: Any) -> Any:
    try:
        schema = parse_json(given or "null", SCHEMA_DEPTH) if isinstance(given, str) else given
    except RecursionError:
        raise ValueError("the schema is nested too deeply") from None
    return _unwrapped(schema)


def _unwrapped(given: Any) -> Any:
    """OpenAI's `response_format`, or its inner object, where a bare schema belongs.

    Read as a schema, `{"name": ..., "schema": ...}` would allow any value.
    """
    if not isinstance(given, dict):
        return given
    named = given.get("json_schema") or given
    if isinstance(named, dict) and "schema" in named and named.keys() <= WRAPPER_KEYS:
        return named["schema"]
    if given == {"type": "json_object"}:
        return {"type": "object"}
    return None if given == {"type": "text"} else given


SchemaOrText = Annotated[Json | None, BeforeValidator(_as_schema)]
Choices = Annotated[Many[str], Field(min_length=1, max_length=10_000)]
Word = Annotated[str, Field(max_length=200)]


class StructuredOutputs(Wire, extra="allow", coerce_numbers_to_str=True):
    body: SchemaOrText = Field(None, alias="json")
    json_object: bool = False
    choice: Choices | None = None
    regex: str = ""
    grammar: str = ""


class Foreign(SamplingFields, extra="allow", coerce_numbers_to_str=True):
    max_tokens: int | None = Field(None, ge=-2, validation_alias=AliasChoices(*LIMIT_NAMES))
    min_tokens: int = Field(0, ge=-1, validation_alias=AliasChoices("min_tokens", "min_new_tokens"))
    stop: Stops = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    stop_token_ids: Many[StrictInt] = Field([], max_length=1024)
    ignore_eos: bool = False
    bad_words: Many[Word] = Field(
        [], max_length=1024, validation_alias=AliasChoices("bad_words", "banned_strings")
    )
    repeat_last_n: int = -1

    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrText = None
    guided_choice: Choices | None = None
    guided_regex: str = ""
    guided_grammar: str = ""
    json_schema: SchemaOrText = None
    grammar: str = ""
    grammar_lazy: bool = False
    regex: str = ""
    ebnf: str = ""
    format: Annotated[Literal["", "text", "json"] | Json | None, BeforeValidator(_unwrapped)] = ""
    response_format: ResponseFormat = ResponseFormat()

    add_generation_prompt: bool | None = None
    continue_final_message: bool | Literal["content"] | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    truncate: bool | None = None
    chat_template_kwargs: Json = Field({})
    think: bool | None = Field(None, validation_alias=AliasChoices("think", "enable_thinking"))
    reasoning_effort: Effort | None = None
    thinking_budget: int = Field(-1, ge=-1, validation_alias=AliasChoices(*BUDGET_NAMES))


def with_foreign_fields(
    request: ChatRequest, extra: Mapping[str, Any] | None, max_tokens: int | None = None
) -> ChatRequest:
    """`extra` is the fields that the dialect didn't read. `max_tokens` is its default."""
    if not extra:
        return _with_limit(request, max_tokens)
    given, warnings = _validated(extra)
    if given.max_tokens is not None:
        max_tokens = given.max_tokens
    request = replace(
        _with_limit(request, max_tokens),
        sampling=request.sampling.over(given.sampling),
        stop=request.stop or tuple(filter(None, given.stop)),
        stop_tokens=tuple(given.stop_token_ids),
        min_tokens=max(0, given.min_tokens),
        ignore_eos=request.ignore_eos or given.ignore_eos,
        banned_words=(
            *request.banned_words,
            *given.banned_words,
            *filter(str.strip, given.bad_words),
        ),
        truncate=given.truncate if request.truncate is None else request.truncate,
        show_control_tokens=bool(request.raw) and not given.skip_special_tokens,
        warnings=(*request.warnings, *warnings),
    )
    request = _with_answer_format(request, given)
    if not request.raw:
        request = _with_template_options(request, given)
    if ignored := _ignored(given, request):
        names = ", ".join(f"`{name}`" for name in ignored)
        warning = f"this route doesn't offer {names}, so the reply was made without"
        request = replace(request, warnings=(*request.warnings, warning))
    return request


def _validated(extra: Mapping[str, Any]) -> tuple[Foreign, list[str]]:
    options = extra.get("options")  # Ollama keeps its sampling fields in there.
    fields = {**options, **extra} if isinstance(options, dict) else dict(extra)
    if fields.get("num_predict") == 0:  # Unlike llama-server's 0, Ollama's means unset.
        del fields["num_predict"]
    warnings: list[str] = []
    while True:
        try:
            return Foreign.model_validate(fields), warnings
        except ValidationError as error:
            problem, param = describe_error(error)
            name = param.partition(".")[0].partition("[")[0]
            if name in REFUSED_IF_INVALID or name not in fields:
                raise BadRequest(problem, param) from None
            warnings.append(f"{problem}, so `{name}` was ignored")
            del fields[name]


def _with_limit(request: ChatRequest, default: int | None) -> ChatRequest:
    """A negative limit is llama.cpp's and Ollama's way to ask for none."""
    limit = default if request.max_tokens is None else request.max_tokens
    return replace(request, max_tokens=None if limit is None or limit < 0 else limit)


def _with_answer_format(request: ChatRequest, given: Foreign) -> ChatRequest:
    if given.grammar and given.grammar_lazy:
        raise BadRequest("`grammar_lazy` is not supported; use `tools`", "grammar_lazy")
    forms = _answer_formats(given)
    if not forms:
        return request
    chosen: Schema | Constraint | None
    if request.schema or request.tool_choice.mode == "required":
        chosen, unused = request.schema, forms
    else:
        # A SimonLM in front of us sends one constraint in both vLLM's and llama-server's words.
        first, *others = forms
        if first.startswith("structured_outputs") and "grammar" in others:
            others.remove("grammar")
        chosen, unused = forms[first], {name: forms[name] for name in others}
    warnings = [
        f"`{name}` was ignored, since another field says what the reply must be"
        for name, form in unused.items()
        if form != chosen
    ]
    request = replace(request, warnings=(*request.warnings, *warnings))
    if isinstance(chosen, Constraint):
        return replace(request, constraint=chosen)
    return replace(request, schema=chosen)


def _answer_formats(given: Foreign) -> dict[str, Schema | Constraint]:
    """Every form that the request gives its answer, by the field that gives it."""
    outputs, any_object = given.structured_outputs, {"type": "object"}
    schemas = {
        "structured_outputs.json": outputs.body,
        "structured_outputs.json_object": any_object if outputs.json_object else None,
        "guided_json": given.guided_json,
        "json_schema": given.json_schema,
        "format": any_object if given.format == "json" else given.format,
    }
    choices = {"structured_outputs.choice": outputs.choice, "guided_choice": given.guided_choice}
    regexes = {
        "structured_outputs.regex": outputs.regex,
        "guided_regex": given.guided_regex,
        "regex": given.regex,
    }
    grammars = {
        "structured_outputs.grammar": outputs.grammar,
        "guided_grammar": given.guided_grammar,
        "grammar": given.grammar,
        "ebnf": given.ebnf,
    }
    forms: dict[str, Schema | Constraint] = {}
    if schema := given.response_format.to_schema():
        forms["response_format"] = schema
    forms |= {name: Schema(body) for name, body in schemas.items() if isinstance(body, dict)}
    forms |= {name: Constraint(name, choices=tuple(each)) for name, each in choices.items() if each}
    forms |= {name: Constraint(name, regex=text) for name, text in regexes.items() if text}
    forms |= {name: Constraint(name, grammar=text) for name, text in grammars.items() if text}
    return forms


def _with_template_options(request: ChatRequest, given: Foreign) -> ChatRequest:
    if given.continue_final_message:
        request = replace(request, continue_final_message=True)
    elif given.add_generation_prompt is not None:
        request = replace(request, continue_final_message=not given.add_generation_prompt)
    elif given.continue_final_message is False and not _came_through_sglang_router(given):
        request = replace(request, continue_final_message=False)

    variables = {k: v for k, v in given.chat_template_kwargs.items() if v is not None}
    budget = None if given.thinking_budget < 0 else given.thinking_budget
    switches = request.think, given.think
    think = thinking_switch(switches, variables, given.reasoning_effort, budget)
    return replace(
        request,
        template_kwargs=request.template_kwargs or variables,
        think=think,
        effort=request.effort or given.reasoning_effort,
        thinking_budget=budget if request.thinking_budget is None else request.thinking_budget,
    )


def _came_through_sglang_router(given: Foreign) -> bool:
    """It adds `continue_final_message: false` and this field to every request."""
    return "separate_reasoning" in (given.model_extra or {})


def _ignored(given: Foreign, request: ChatRequest) -> list[str]:
    unread = {**(given.structured_outputs.model_extra or {}), **(given.model_extra or {})}
    names = [
        name
        for name, harmless in NOT_OFFERED.items()
        if name in unread and unread[name] not in harmless
    ]
    penalised = request.sampling.repetition_penalty not in (None, 1)
    if penalised and given.repeat_last_n != -1:
        names.append("repeat_last_n")
    # A plain prompt always gets the model's BOS token, and a chat gets only its template's.
    if given.add_special_tokens not in (None, bool(request.raw)):
        names.append("add_special_tokens")
    if not request.raw:
        if not given.skip_special_tokens:
            names.append("skip_special_tokens")
        if given.add_generation_prompt is False and request.messages[-1].role != "assistant":
            names.append("add_generation_prompt")
    return names

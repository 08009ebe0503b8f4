"""Running jobs on an engine in this process."""

from collections import defaultdict

from simonlm.engine.engine import Engine
from simonlm.engine.job import FinishOutput, Job, JobFailure, PromptOutput, TokenOutput
from simonlm.engine.phases import Phase
from simonlm.request import Sampling


def engine_of(model, **options):
    return Engine(model.context, model.vocabulary, model.config, **options)


def job(number, prompt, max_tokens=8, banned=frozenset(), **fields):
    fields.setdefault("sampling", Sampling(temperature=0))
    fields.setdefault("phases", {"text": Phase(banned=banned)})
    return Job(number, list(prompt), start="text", max_tokens=max_tokens, **fields)


class Results:
    def __init__(self):
        self.tokens, self.logprobs = defaultdict(list), defaultdict(list)
        self.all_stats, self.failures = {}, {}
        self.echoes = {}

    def add(self, outputs):
        for output in outputs:
            key = output.job if not getattr(output, "choice", 0) else (output.job, output.choice)
            match output:
                case TokenOutput():
                    self.tokens[key].append(output.id)
                    self.logprobs[key].append(output.logprob)
                case PromptOutput():
                    self.echoes[key] = [each.logprob for each in output.logprobs[1:]]
                case FinishOutput():
                    self.all_stats[key] = output.stats
                case JobFailure():
                    self.failures[key] = output.error


def run(engine, *jobs, results=None):
    results = results or Results()
    for each in jobs:
        engine.submit(each)
    for _ in range(20_000):
        if not engine.busy:
            return results
        results.add(engine.step())
        engine.kv_cache.check()
    raise AssertionError("the engine makes no progress")


def cheap_drafts(engine, token_cost=0.01):
    """Make a larger batch cost almost nothing more, so that every draft is verified."""
    engine.costs.decode_seconds = lambda smallest, count: [1 + n * token_cost for n in range(count)]
    return engine

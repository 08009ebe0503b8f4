from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.chunked_prefill import Demand, plan

demands = st.lists(st.builds(Demand, st.integers(1, 2000), st.booleans()), min_size=1, max_size=32)


@given(demands, st.integers(1, 5000))
def test_a_step_fits_the_batch_and_moves_every_reply_and_the_oldest_prompt(demands, budget):
    counts = plan(demands, budget, 256)
    assert 0 < sum(counts) <= 256
    assert all(0 <= count <= demand.tokens for count, demand in zip(counts, demands, strict=True))
    oldest = [i for i, demand in enumerate(demands) if demand.reading][:1]
    assert all(counts[i] for i, demand in enumerate(demands) if not demand.reading or i in oldest)


def test_a_short_question_does_not_wait_for_a_document():
    assert plan([Demand(9000, True), Demand(1, False), Demand(20, True)], 41, 512) == [20, 1, 20]


def test_a_prompt_alone_gets_the_whole_budget():
    assert plan([Demand(9000, True)], 128, 512) == [128]

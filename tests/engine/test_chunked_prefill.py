"""How a step's token budget is divided."""

from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.chunked_prefill import divide_budget
from simonlm.engine.sequence import Demand

demands = st.lists(st.builds(Demand, st.integers(1, 2000), st.booleans()), min_size=1, max_size=32)


@given(demands, st.integers(1, 5000))
def test_a_step_fits_the_batch_and_advances_every_decode_and_the_oldest_prefill(demands, budget):
    counts = divide_budget(demands, budget, 256)
    assert 0 < sum(counts) <= 256
    assert all(0 <= count <= demand.tokens for count, demand in zip(counts, demands, strict=True))
    oldest = [i for i, demand in enumerate(demands) if demand.prefilling][:1]
    assert all(
        counts[i] for i, demand in enumerate(demands) if not demand.prefilling or i in oldest
    )


def test_a_short_question_does_not_wait_for_a_document():
    assert divide_budget([Demand(9000, True), Demand(1, False), Demand(20, True)], 41, 512) == [
        20,
        1,
        20,
    ]


def test_a_prompt_alone_gets_the_whole_budget():
    assert divide_budget([Demand(9000, True)], 128, 512) == [128]

"""The benchmark's verdicts."""

import pytest

from bench.race import Workload


@pytest.mark.parametrize(
    ("peers", "ratios", "verdict"),
    [
        ((30, 15, 20), "1.50× (3.00× its defaults)", "1.3× (2.5×)"),
        ((22, 15, 20), "1.50× (2.20× its defaults)", "1.3× (2.5×, missed)"),
        ((30, 20, 12), "1.20× (3.00× its defaults)", "1.3×, missed (2.5×)"),
    ],
)
def test_a_row_is_judged_against_the_best_peer_and_the_defaults(peers, ratios, verdict):
    assert Workload("Crowd", "s", 1.3, None, over_defaults=2.5).row(10, *peers)[-2:] == [
        ratios,
        verdict,
    ]


def test_the_best_peer_at_a_rate_is_the_one_with_the_highest():
    row = Workload("Streams", "tok/s", 1, None).row(90, 50, 100)
    assert row == ["Streams (tok/s)", "90", "50", "100", "0.90×", "1×, missed"]

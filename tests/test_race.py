"""How the benchmark reports a speedup against its target, and how it draws its chart."""

from xml.etree import ElementTree

import pytest

from bench import chart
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


def test_the_chart_has_a_log_scale_on_which_a_loss_points_left():
    svg = ElementTree.fromstring(chart.draw({"Half <": 0.5, "Twice": 2, "Eight times": 8}))
    _background, *bars = svg.findall("{*}rect")
    assert [(int(bar.get("x")), int(bar.get("width"))) for bar in bars] == [
        (210, 100),
        (310, 100),
        (310, 300),
    ]
    assert [text.text for text in svg.findall("{*}text")][:2] == ["Half <", "0.5×"]


def test_other_engines_are_judged_by_the_fastest_against_a_target_of_their_own():
    cells = Workload("Prefill", "s", 2, None, over_others=1.5).other_cells(10, 20, 14)
    assert cells == ["20", "14", "1.40×", "1.5×, missed"]

import pytest

from simonlm.engine import machine
from simonlm.service.room import Claim, fits
from simonlm.settings import Settings

GB = 10**9


@pytest.mark.parametrize(
    ("size", "vram", "loaded", "expected"),
    [
        (99, 0, [], True),
        (5, 0, [Claim(4 * GB, 0, GB)], True),
        (6, 0, [Claim(4 * GB, 0, GB)], False),  # 8 look free, but 3 of them are its weights.
        (14, 24, [Claim(10 * GB, 1, GB)], True),
        (15, 24, [Claim(10 * GB, 1, GB)], False),
    ],
)
def test_a_model_fits_in_what_the_others_have_not_claimed(
    monkeypatch, size, vram, loaded, expected
):
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * GB)
    monkeypatch.setattr(machine, "total_memory", lambda: 16 * GB)
    assert fits(size * GB, vram * GB, loaded, Settings()) is expected

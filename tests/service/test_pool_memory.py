"""Whether a model fits in memory beside the loaded ones."""

import pytest

from simonlm.engine import machine
from simonlm.service.memory_budget import Reservation, fits
from simonlm.settings import Settings

GB = 10**9


@pytest.mark.parametrize(
    ("size", "vram", "loaded", "expected"),
    [
        (99, 0, [], True),
        (5, 0, [Reservation(4 * GB, 0, GB)], True),
        (6, 0, [Reservation(4 * GB, 0, GB)], False),  # 8 free + 1 private - 4 reserved = 5 GB.
        (14, 24, [Reservation(10 * GB, 1, GB)], True),
        (15, 24, [Reservation(10 * GB, 1, GB)], False),
    ],
)
def test_a_model_fits_in_what_the_others_have_not_reserved(
    monkeypatch, size, vram, loaded, expected
):
    monkeypatch.setattr(machine, "free_memory", lambda: 8 * GB)
    monkeypatch.setattr(machine, "total_memory", lambda: 16 * GB)
    assert fits(size * GB, vram * GB, loaded, Settings()) is expected


@pytest.mark.parametrize(("free", "expected"), [(8, True), (1, False)])
def test_embeddings_that_stay_on_the_cpu_need_ram_and_no_vram(monkeypatch, free, expected):
    monkeypatch.setattr(machine, "free_memory", lambda: free * GB)
    monkeypatch.setattr(machine, "total_memory", lambda: 16 * GB)
    assert (
        fits(4 * GB, 8 * GB, [Reservation(5 * GB, 1, 0)], Settings(), cpu_only=2 * GB) is expected
    )

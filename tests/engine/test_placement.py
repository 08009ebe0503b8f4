"""The search for a placement, on made-up sizes for which every placement can be tried."""

from hypothesis import given
from hypothesis import strategies as st

from simonlm.engine.placement import Layer, Placement, Placer, largest


def placer_for(layers, free, copies=0):
    """The first GPU in use takes `copies` more bytes while any weights are on the CPU."""

    def room(placement):
        used = [
            sum(
                layers[index].weights - layers[index].experts * (index in placement.cpu_experts)
                for index in placement.layers_of(gpu, len(layers))
            )
            for gpu in range(len(free))
        ]
        if placement.gpu_layers and placement.fraction_on_gpu(layers) < 1:
            used[next(gpu for gpu, count in enumerate(placement.split) if count)] += copies
        return [limit - size for limit, size in zip(free, used, strict=True)]

    return Placer(layers, free, room)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=60), st.integers(-10, 20000))
def test_the_search_finds_the_last_number_that_leaves_room(sizes, limit):
    fitting = [n for n in range(1, len(sizes) + 1) if sum(sizes[:n]) <= limit]
    assert largest(1, len(sizes), lambda n: limit - sum(sizes[:n])) == max(fitting, default=0)


def test_the_search_takes_four_tries_on_a_straight_line():
    tries = []
    assert largest(1, 1000, lambda n: tries.append(n) or 6180 - 10 * n + 5) == 618
    assert len(tries) == 4


LAYERS = st.lists(
    st.builds(lambda dense, experts: Layer(dense + experts, experts), *[st.integers(1, 50)] * 2),
    min_size=2,
    max_size=12,
)


@given(LAYERS, st.lists(st.integers(0, 400), min_size=1, max_size=2))
def test_no_placement_that_fits_has_more_layers(layers, free):
    placer, count = placer_for(layers, free), len(layers)
    found = placer.most_layers()
    assert placer.fits(found)
    more = found.gpu_layers + 1
    if more <= count:
        splits = [(n, more - n) for n in range(more + 1)] if len(free) == 2 else [(more,)]
        all_experts = tuple(range(count - more, count))
        assert not any(placer.fits(Placement(split, all_experts)) for split in splits)


@given(LAYERS, st.lists(st.integers(0, 400), min_size=1, max_size=4), st.integers(0, 100))
def test_a_placement_fits_whichever_gpu_takes_the_copies_of_cpu_tensors(layers, free, copies):
    placer = placer_for(layers, free, copies)
    assert placer.fits(placer.most_layers())


def test_gpus_share_the_layers_by_their_memory_unless_only_another_split_fits():
    layers = [Layer(10)] * 8
    assert placer_for(layers, [300, 100]).whole_layers(8).split == (6, 2)
    layers = [Layer(10), Layer(10), Layer(10), Layer(10), Layer(30)]
    assert placer_for(layers, [38, 40]).whole_layers(5).split == (3, 2)

"""Which layers, and which of a mixture's experts, go on which GPU.

Nothing here computes a size. Each search asks how much room a placement would leave on each GPU,
and llama.cpp's own figures answer.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate


@dataclass(frozen=True)
class Layer:
    """The bytes of one layer's tensors in a GGUF."""

    weights: int = 0
    experts: int = 0
    """The part of `weights` that is routed experts, which can stay on the CPU without the rest."""


@dataclass(frozen=True)
class Placement:
    split: tuple[int, ...] = ()
    """How many layers each GPU takes. They are the model's last, and the output is one of them."""
    cpu_experts: tuple[int, ...] = ()
    """The offloaded layers whose experts stay on the CPU."""

    @property
    def gpu_layers(self) -> int:
        return sum(self.split)

    def layers_of(self, gpu: int, n_layers: int) -> range:
        first = n_layers - sum(self.split[gpu:])
        return range(first, first + self.split[gpu])

    def fraction_on_gpu(self, layers: Sequence[Layer]) -> float:
        """A layer with experts on the CPU counts in part, by its bytes."""
        on_cpu = sum(layers[index].experts / layers[index].weights for index in self.cpu_experts)
        return (self.gpu_layers - on_cpu) / len(layers)


@dataclass(frozen=True)
class Placer:
    layers: Sequence[Layer]
    free: Sequence[int]
    """The bytes that the model may take on each GPU."""
    room: Callable[[Placement], Sequence[int]]
    """The bytes that a placement leaves on each GPU, which are negative where it doesn't fit."""

    def fits(self, placement: Placement) -> bool:
        return not placement.gpu_layers or min(self.room(placement)) >= 0

    def whole_layers(self, count: int) -> Placement:
        """Offload exactly `count` layers with their experts, even if they don't fit."""
        shared = self._in_proportion(count)
        if len(self.free) == 1 or self.fits(shared):
            return shared
        filled = self._fill(count, lambda placement: placement)
        return filled if filled.gpu_layers == count else shared

    def most_layers(self) -> Placement:
        """Offload as many layers as fit without their experts, and then as many experts."""
        placement = self._without_experts(self._in_proportion(len(self.layers)))
        if not self.fits(placement):
            placement = self._fill(len(self.layers), self._without_experts)
        if placement.gpu_layers == len(self.layers):
            for gpu in range(len(self.free)):
                placement = self._add_experts(placement, gpu)
        return placement

    def _in_proportion(self, count: int) -> Placement:
        """Divide the weights of the last `count` layers as the GPUs' free memory is divided."""
        sizes = [layer.weights for layer in self.layers[len(self.layers) - count :]]
        limits = list(accumulate(max(free, 1) for free in self.free))
        scale = limits[-1] / max(sum(sizes), 1)
        split = [0] * len(limits)
        for size, end in zip(sizes, accumulate(sizes), strict=True):
            split[bisect_right(limits[:-1], (end - size / 2) * scale)] += 1
        return Placement(tuple(split))

    def _fill(self, count: int, adjust: Callable[[Placement], Placement]) -> Placement:
        """Fill each GPU, from the last to the first, until `count` layers have a place."""
        split = [0] * len(self.free)
        for gpu in reversed(range(len(split))):
            left = count - sum(split)

            def room_with(layers: int, gpu: int = gpu, left: int = left) -> int:
                # The first GPU in use also takes a copy of each CPU tensor during a prefill. So
                # that no other is charged for that, the first gets one layer in this trial.
                trial = [min(1, left - layers), *split[1:]]
                trial[gpu] = layers
                return self.room(adjust(Placement(tuple(trial))))[gpu]

            split[gpu] = largest(1, left, room_with)
        # If the first GPU got no layer, those copies go to the next, which may now be too full.
        while not self.fits(placement := adjust(Placement(tuple(split)))):
            room = self.room(placement)
            split[room.index(min(room))] -= 1
        return placement

    def _without_experts(self, placement: Placement) -> Placement:
        offloaded = range(len(self.layers) - placement.gpu_layers, len(self.layers))
        with_experts = tuple(index for index in offloaded if self.layers[index].experts)
        return replace(placement, cpu_experts=with_experts)

    def _add_experts(self, placement: Placement, gpu: int) -> Placement:
        own = placement.layers_of(gpu, len(self.layers))
        last_first = [index for index in reversed(own) if index in placement.cpu_experts]

        def with_experts(count: int) -> Placement:
            on_cpu = (index for index in placement.cpu_experts if index not in last_first[:count])
            return replace(placement, cpu_experts=tuple(on_cpu))

        def room_with(count: int) -> int:
            room = self.room(with_experts(count))
            return room[gpu] if min(room) >= 0 else min(room)

        return with_experts(largest(1, len(last_first), room_with))


def largest(low: int, high: int, room: Callable[[int], int]) -> int:
    """The largest number from `low` to `high` that leaves room, or else `low - 1`.

    Room falls almost in a straight line, so interpolation takes fewer tries than bisection.
    """
    if high < low or (at_high := room(high)) >= 0:
        return max(high, low - 1)
    if (at_low := room(low)) < 0:
        return low - 1
    last_fitted = None
    while high - low > 1:
        guess = low + max(1, (high - low) * at_low // (at_low - at_high))
        fits = (at_guess := room(guess)) >= 0
        if fits == last_fitted:  # The Illinois rule: a bend in the line must not stall one end.
            at_low, at_high = at_low // 2, at_high // 2
        if last_fitted := fits:
            low, at_low = guess, at_guess
        else:
            high, at_high = guess, at_guess
    return low

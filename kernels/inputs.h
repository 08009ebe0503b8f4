// Quantising a product's inputs to 8 bits. The values are those that ggml would use: Q8_K for
// K-quants, and Q8_0 for the others.
#pragma once

#include "formats.h"

namespace simonlm::ISA {

// One token's inputs to one slab of weights.
template <class Format>
struct InputSlab {
    int8_t quants[SLAB];
    float scales[SLAB / Format::BLOCK];
    // With a BIAS, the value that each group's sum starts from, which cancels the bias.
    // With mins, the sums of the inputs of each of MIN_PAIRS, as two 16-bit integers.
    int32_t offsets[Format::HAS_MINS ? 4 : SLAB / Format::GROUP];
};

// Quantise a block, and return its scale.
template <int BLOCK>
INLINE float quantise_block(const float * values, int8_t * quants) {
    const float largest = largest_magnitude(values, BLOCK);
    const float factor = largest == 0 ? 0 : 127 / largest;
    for (int i = 0; i < BLOCK; i += 32) round_to_32_bytes(values + i, factor, quants + i);
    if (BLOCK == 32) return round_to_half(largest / 127);
    return largest == 0 ? 0 : 1 / factor;
}

INLINE int32_t pack_shorts(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }

template <class Format>
INLINE void set_offsets(int count, InputSlab<Format> & out) {
    if constexpr (Format::HAS_MINS) {
        for (int pair = 0; pair < 4; pair++) {
            const PairSums first = sum_quants(out.quants + 32 * MIN_PAIRS[pair][0], 32);
            const PairSums second = sum_quants(out.quants + 32 * MIN_PAIRS[pair][1], 32);
            out.offsets[pair] = pack_shorts(first.total(), second.total());
        }
    } else {
        constexpr int BIAS = Format::BIAS;
        for (int group = 0; group < count / Format::GROUP; group++) {
            const PairSums sums = sum_quants(out.quants + group * Format::GROUP, Format::GROUP);
            out.offsets[group] = HAS_VNNI ? -BIAS * sums.total()
                                          : pack_shorts(-BIAS * sums.low, -BIAS * sums.high);
        }
    }
}

// `count` is less than SLAB only at the end of a row of 32-weight blocks.
template <class Format>
void quantise_slab(const float * values, int count, InputSlab<Format> & out) {
    for (int i = 0; i < count; i += Format::BLOCK) {
        out.scales[i / Format::BLOCK] = quantise_block<Format::BLOCK>(values + i, out.quants + i);
    }
    set_offsets(count, out);
}

}  // namespace simonlm::ISA

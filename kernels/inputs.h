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
    __m256 magnitudes = {};
    for (int i = 0; i < BLOCK; i += 8) {
        const __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.f), load<__m256>(values + i));
        magnitudes = _mm256_max_ps(magnitudes, magnitude);
    }
    const float largest = max_lane(magnitudes);
    const float factor = largest == 0 ? 0 : 127 / largest;
    for (int i = 0; i < BLOCK; i += 32) {
        __m256i rounded[4];
        UNROLL for (int j = 0; j < 4; j++) {
            rounded[j] = _mm256_cvtps_epi32(load<__m256>(values + i + 8 * j) * factor);
        }
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                                 _mm256_packs_epi32(rounded[2], rounded[3]));
        // Packing works within 128-bit halves, which interleaves the words.
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        store(quants + i, _mm256_permutevar8x32_epi32(bytes, order));
    }
    if (BLOCK == 32) return _cvtsh_ss(_cvtss_sh(largest / 127, _MM_FROUND_TO_NEAREST_INT));
    return largest == 0 ? 0 : 1 / factor;
}

struct PairSums {
    int16_t low, high;  // The sums of bytes 0 and 1, and of bytes 2 and 3, of each word.

    int total() const { return low + high; }
};

INLINE PairSums sum_quants(const int8_t * quants, int count) {
    __m128i sums = {};
    for (int i = 0; i < count; i += 16) {
        sums = _mm_add_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(1), load<__m128i>(quants + i)));
    }
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 4));
    return load<PairSums>(&sums);
}

INLINE int32_t pack_shorts(int low, int high) { return uint16_t(low) | uint32_t(high) << 16; }

// `count` is less than SLAB only at the end of a row of 32-weight blocks.
template <class Format>
void quantise_slab(const float * values, int count, InputSlab<Format> & out) {
    for (int i = 0; i < count; i += Format::BLOCK) {
        out.scales[i / Format::BLOCK] = quantise_block<Format::BLOCK>(values + i, out.quants + i);
    }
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

}  // namespace simonlm::ISA

// Lets ggml's CPU attention work in tiles on short steps too. patch.cmake puts it into ops.cpp.
//
// Left alone, ggml attends to one pair of token and cell at a time until a step has 64 tokens.
// Its tiled kernel does a pair far sooner, but must first transpose every cell's key.
#pragma once

#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>

// Off until simonlm/engine/llama/kernels.py turns it on. Off, ggml chooses as it always does.
static bool tiles_on = false;

extern "C" { GGML_BACKEND_API void simonlm_tile_attention(bool on); }
void simonlm_tile_attention(bool on) { tiles_on = on; }

// A tile computes its masked pairs too, so it loses where the tokens are of many sequences.
// `share` is how many rows, each a token's head, a thread takes at once.
static bool tiles_pay(const ggml_tensor * mask, int64_t tokens, int64_t share) {
    // In untiled pairs. Measured: about 2 a cell, and a pair 0.25 with AVX2 or 0.15 with AVX-512.
    constexpr double CELL_COST = 2.5, PAIR_COST = 0.25;
    constexpr ggml_fp16_t MASKED = 0xFC00;  // Minus infinity
    const double cost = PAIR_COST + CELL_COST / std::min(tokens, share);
    if (!tiles_on || !mask || cost >= 1) {
        return false;
    }
    int64_t visible = 0, computed = 0;
    for (int64_t first = 0; first < mask->ne[0]; first += GGML_FA_TILE_KV) {
        const int64_t cells = std::min<int64_t>(GGML_FA_TILE_KV, mask->ne[0] - first);
        int64_t masked = 0;
        for (int64_t token = 0; token < tokens; token++) {
            const auto * row = (const char *) mask->data + token * mask->nb[1];
            const auto * begin = (const ggml_fp16_t *) row + first;
            masked += std::count(begin, begin + cells, MASKED);
        }
        if (masked < tokens * cells) {  // ggml skips an empty tile.
            visible += tokens * cells - masked;
            computed += tokens * GGML_FA_TILE_KV;
        }
    }
    return cost * computed < visible;
}

// Writes the F16 keys of `cells` cells as the columns of `tile`, eight by eight, and returns how
// many cells it did. ggml's own loop, which does the rest, is several times slower.
template <typename KeyOf>
static int tiles_transpose(float * tile, const ggml_tensor * keys, int cells, KeyOf key_of) {
    const int64_t width = keys->ne[0];
    if (!tiles_on || keys->type != GGML_TYPE_F16 || width % 8) {
        return 0;
    }
    for (int cell = 0; cell + 8 <= cells; cell += 8) {
        const __m128i * rows[8];
        for (int i = 0; i < 8; i++) {
            rows[i] = (const __m128i *) key_of(cell + i);
        }
        for (int64_t block = 0; block < width / 8; block++) {
            __m256 ones[8], twos[8], fours[8];  // By how many cells lie side by side in each.
            for (int i = 0; i < 8; i++) {
                ones[i] = _mm256_cvtph_ps(_mm_loadu_si128(rows[i] + block));
            }
            for (int i : {0, 2, 4, 6}) {
                twos[i]     = _mm256_unpacklo_ps(ones[i], ones[i + 1]);
                twos[i + 1] = _mm256_unpackhi_ps(ones[i], ones[i + 1]);
            }
            for (int i : {0, 4}) {
                fours[i]     = _mm256_shuffle_ps(twos[i], twos[i + 2], 0x44);
                fours[i + 1] = _mm256_shuffle_ps(twos[i], twos[i + 2], 0xEE);
                fours[i + 2] = _mm256_shuffle_ps(twos[i + 1], twos[i + 3], 0x44);
                fours[i + 3] = _mm256_shuffle_ps(twos[i + 1], twos[i + 3], 0xEE);
            }
            for (int i = 0; i < 4; i++) {
                float * low = tile + (8 * block + i) * GGML_FA_TILE_KV + cell;
                float * high = low + 4 * GGML_FA_TILE_KV;
                _mm256_storeu_ps(low, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20));
                _mm256_storeu_ps(high, _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31));
            }
        }
    }
    return cells - cells % 8;
}

#else

static bool tiles_pay(const ggml_tensor *, int64_t, int64_t) { return false; }

template <typename KeyOf>
static int tiles_transpose(float *, const ggml_tensor *, int, KeyOf) { return 0; }

#endif

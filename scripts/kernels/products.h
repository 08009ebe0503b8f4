// Multiplies Q4_K and Q6_K weights by a few tokens. patch.cmake puts it into repack.cpp.
//
// ggml's own kernels unpack a weight again for every token, or every few. This one unpacks it once
// for them all. The integer sums are ggml's, and only the floats add up in another order.
#pragma once

// By ggml_type. Off until simonlm/engine/llama/kernels.py turns it on.
static bool products_on[GGML_TYPE_COUNT] = {};

extern "C" {
GGML_BACKEND_API void simonlm_products(int type, bool on);
// Does these rows of a MUL_MAT for these tokens, or returns false to leave them to ggml.
bool simonlm_multiply(ggml_tensor * product, const void * inputs, bool repacked,
                      int64_t first_row, int64_t end_row, int64_t first_token, int64_t end_token);
}
void simonlm_products(int type, bool on) { products_on[type] = on; }

#if defined(__AVX2__) && defined(__F16C__)
#include <algorithm>
#include <type_traits>

#include "unpacking.h"

namespace simonlm {

// Where the `i`th eight inputs of a token are, the `i`th four sums of 16 inputs, and their scale.
struct Interleaved {
    const block_q8_Kx4 * block;
    const void * inputs(int token, int i) const { return block->qs + 32 * i + 8 * token; }
    const void * sums(int token, int i) const { return block->bsums + 16 * i + 4 * token; }
    float scale(int token) const { return block->d[token]; }
};
struct Plain {
    const block_q8_K * block;
    int blocks;
    const void * inputs(int token, int i) const { return block[token * blocks].qs + 8 * i; }
    const void * sums(int token, int i) const { return block[token * blocks].bsums + 4 * i; }
    float scale(int token) const { return block[token * blocks].d; }
};

template <int TOKENS, int SCALES, typename Tokens>
static inline void add_products(const FourRows<SCALES> & rows, Tokens tokens, __m256 * totals) {
    constexpr int SHARING = 32 / SCALES;
    __m256i scaled[TOKENS] = {};
    _Pragma("GCC unroll 2") for (int part = 0; part < SCALES; part++) {
        UNROLLED for (int token = 0; token < TOKENS; token++) {
            __m256i sum = {};  // 16 bits hold 8 products of 15 * 128, or 4 of 63 * 128.
            UNROLLED for (int j = 0; j < SHARING; j++) {
                const int i = part * SHARING + j;
                const __m256i inputs = to_every_row(tokens.inputs(token, i));
                sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(rows.weights[i], inputs));
            }
            scaled[token] = _mm256_add_epi32(scaled[token], _mm256_madd_epi16(sum, rows.scales[part]));
        }
    }
    UNROLLED for (int token = 0; token < TOKENS; token++) {
        __m256i sum = {};
        UNROLLED for (int i = 0; i < 4; i++) {
            const __m256i sums = to_every_row(tokens.sums(token, i));
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(rows.offsets[i], sums));
        }
        const __m256 product =
            _mm256_cvtepi32_ps(scaled[token]) * rows.scale - _mm256_cvtepi32_ps(sum) * rows.offset;
        totals[token] += product * tokens.scale(token);
    }
}

// `rows` is a multiple of four. `stride` floats lie between two tokens' results.
template <typename Block>
static void multiply(const Block * matrix, int width, int rows, const block_q8_K * inputs, int tokens,
                     float * out, size_t stride) {
    constexpr int AT_ONCE = 32;
    const int blocks = width / QK_K;
    for (int first = 0; first < tokens; first += AT_ONCE) {
        const int count = std::min(AT_ONCE, tokens - first);
        const auto start = [&](int token) { return inputs + (size_t) (first + token) * blocks; };
        for (int row = 0; row < rows; row += 4) {
            __m256 totals[AT_ONCE] = {};
            for (int at = 0; at < blocks; at++) {
                const auto unpacked = unpack(matrix, blocks, row, at);
                int token = 0;
                for (; token + 4 <= count; token += 4) {
                    if constexpr (std::is_same_v<Block, block_q4_Kx8>) {  // Its tokens are repacked too.
                        const auto * four = (const block_q8_Kx4 *) start(token);
                        add_products<4>(unpacked, Interleaved{four + at}, totals + token);
                    } else {
                        add_products<4>(unpacked, Plain{start(token) + at, blocks}, totals + token);
                    }
                }
                for (; token < count; token++) {
                    add_products<1>(unpacked, Plain{start(token) + at, blocks}, totals + token);
                }
            }
            for (int token = 0; token < count; token++) {
                const __m128 low = _mm256_castps256_ps128(totals[token]);
                const __m128 high = _mm256_extractf128_ps(totals[token], 1);
                _mm_storeu_ps(out + (first + token) * stride + row, _mm_hadd_ps(low, high));
            }
        }
    }
}

}  // namespace simonlm

bool simonlm_multiply(ggml_tensor * product, const void * inputs, bool repacked,
                      int64_t first_row, int64_t end_row, int64_t first_token, int64_t end_token) {
    const ggml_tensor * matrix = product->src[0], * input = product->src[1];
    const int rows = end_row - first_row, tokens = end_token - first_token, width = matrix->ne[0];
    const bool known = matrix->type == (repacked ? GGML_TYPE_Q4_K : GGML_TYPE_Q6_K);
    if (!products_on[matrix->type] || !known || tokens < 2 || rows % 4 ||
        !ggml_is_contiguous(matrix) || !ggml_is_matrix(input) || input->type != GGML_TYPE_F32) {
        return false;
    }
    const void * weights = (const char *) matrix->data + first_row * matrix->nb[1];
    const auto * quantised = (const block_q8_K *) inputs + first_token * (width / QK_K);
    const size_t stride = product->nb[1] / sizeof(float);
    float * out = (float *) product->data + first_token * stride + first_row;
    if (repacked) {
        simonlm::multiply((const block_q4_Kx8 *) weights, width, rows, quantised, tokens, out, stride);
    } else {
        simonlm::multiply((const block_q6_K *) weights, width, rows, quantised, tokens, out, stride);
    }
    return true;
}

#else

bool simonlm_multiply(ggml_tensor *, const void *, bool, int64_t, int64_t, int64_t, int64_t) { return false; }

#endif

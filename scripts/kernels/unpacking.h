// Turns blocks of Q4_K and Q6_K weights into the one form that products.h multiplies.
// Each `unpack` takes block number `at` of four rows, and asks memory for the rows that follow.
#pragma once

#include <immintrin.h>

#define UNROLLED _Pragma("GCC unroll 32")

namespace simonlm {

// 256 weights of each of four rows. A row has 64 bits of every vector, so none needs a shuffle.
// A weight stands for `weight * scales * scale - offsets * offset`.
template <int SCALES>
struct FourRows {
    __m256i weights[32];     // A byte each
    __m256i scales[SCALES];  // 16 bits, four times
    __m256i offsets[4];      // 16 bits for each 16 weights
    __m256 scale, offset;    // Twice
};

static inline __m256i load(const void * at) { return _mm256_loadu_si256((const __m256i *) at); }
static inline __m128i load_half(const void * at) { return _mm_loadu_si128((const __m128i *) at); }
static inline __m256i bytes(char value) { return _mm256_set1_epi8(value); }

static inline __m256i to_every_row(const void * eight_bytes) {
    return _mm256_broadcastq_epi64(_mm_loadl_epi64((const __m128i *) eight_bytes));
}

static inline __m256 twice_each(const ggml_half * four) {
    const __m128i halves = _mm_loadl_epi64((const __m128i *) four);
    return _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves));
}

// Past the matrix's end this does nothing: a prefetch never faults.
static inline void prefetch(const void * base, size_t from, size_t size) {
    enum { LINE = 64, READ = 0, SECOND_CACHE = 2 };
    UNROLLED for (size_t at = 0; at < size; at += LINE) {
        __builtin_prefetch((const void *) ((uintptr_t) base + from + at), READ, SECOND_CACHE);
    }
}

// Twelve bytes hold the 6-bit scales of eight rows, then their offsets. Gives a byte each, twice.
static inline __m256i widen_six_bits(const uint8_t * packed) {
    const __m256i words = _mm256_broadcastsi128_si256(load_half(packed));
    const __m256i low = _mm256_srlv_epi32(_mm256_shuffle_epi32(words, _MM_SHUFFLE(2, 1, 2, 0)),
                                          _mm256_setr_epi32(0, 0, 0, 4, 0, 0, 0, 4));
    const __m256i high = _mm256_srli_epi32(_mm256_shuffle_epi32(words, _MM_SHUFFLE(1, 1, 0, 0)), 2);
    return (low & _mm256_set1_epi64x(0x0F0F0F0F3F3F3F3F)) | (high & _mm256_set1_epi64x(0x3030303000000000));
}

// Repacked weights lie by eight rows, already eight bytes of each in turn.
static inline FourRows<8> unpack(const block_q4_Kx8 * matrix, int blocks, int row, int at) {
    const block_q4_Kx8 & block = matrix[(size_t) row / 8 * blocks + at];
    const int first = row % 8;
    prefetch(matrix, ((size_t) (row + 8) * blocks + 4 * at) * sizeof(block_q4_K), 4 * sizeof(block_q4_K));
    FourRows<8> rows;
    UNROLLED for (int i = 0; i < 16; i++) {
        const __m256i both = load(block.qs + 64 * i + 8 * first);
        rows.weights[i / 4 * 8 + i % 4] = both & bytes(15);
        rows.weights[i / 4 * 8 + i % 4 + 4] = _mm256_srli_epi16(both, 4) & bytes(15);
    }
    constexpr int64_t NEXT = 0x0001000100010001;
    constexpr int ZERO_HIGH_BYTE = -0x8000;
    const __m256i own_scale = _mm256_add_epi16(_mm256_setr_epi64x(0, NEXT, 2 * NEXT, 3 * NEXT),
                                               _mm256_set1_epi16(first + ZERO_HIGH_BYTE));
    const __m256i own_offset = _mm256_add_epi16(own_scale, _mm256_set1_epi16(8));
    UNROLLED for (int i = 0; i < 4; i++) {
        const __m256i even = widen_six_bits(block.scales + 24 * i);
        const __m256i odd = widen_six_bits(block.scales + 24 * i + 12);
        rows.scales[2 * i] = _mm256_shuffle_epi8(even, own_scale);
        rows.scales[2 * i + 1] = _mm256_shuffle_epi8(odd, own_scale);
        rows.offsets[i] = _mm256_blend_epi32(_mm256_shuffle_epi8(even, own_offset),
                                             _mm256_shuffle_epi8(odd, own_offset), 0b10101010);
    }
    rows.scale = twice_each(block.d + first);
    rows.offset = twice_each(block.dmin + first);
    return rows;
}

// The first or the second eight of sixteen bytes, from each of four rows.
static inline __m256i across_rows(const void * first_row, size_t row_size, bool second) {
    const char * at = (const char *) first_row;
    const __m256i even = _mm256_set_m128i(load_half(at + 2 * row_size), load_half(at));
    const __m256i odd = _mm256_set_m128i(load_half(at + 3 * row_size), load_half(at + row_size));
    return second ? _mm256_unpackhi_epi64(even, odd) : _mm256_unpacklo_epi64(even, odd);
}

static inline FourRows<16> unpack(const block_q6_K * matrix, int blocks, int row, int at) {
    const block_q6_K * block = matrix + (size_t) row * blocks + at;
    const size_t row_size = blocks * sizeof(*block);
    prefetch(matrix, (row + 4) * row_size + 4 * at * sizeof(*block), 4 * sizeof(*block));
    const auto eight = [&](const void * field, int i) {
        return across_rows((const char *) field + i / 2 * 16, row_size, i % 2);
    };
    FourRows<16> rows;
    UNROLLED for (int i = 0; i < 8; i++) {
        const __m256i high = eight(block->qh, i);
        const __m256i a = eight(block->ql, i / 4 * 8 + i % 4), b = eight(block->ql, i / 4 * 8 + i % 4 + 4);
        __m256i * weights = rows.weights + i / 4 * 16 + i % 4;
        weights[0] = (a & bytes(15)) | (_mm256_slli_epi16(high, 4) & bytes(48));
        weights[4] = (b & bytes(15)) | (_mm256_slli_epi16(high, 2) & bytes(48));
        weights[8] = (_mm256_srli_epi16(a, 4) & bytes(15)) | (high & bytes(48));
        weights[12] = (_mm256_srli_epi16(b, 4) & bytes(15)) | (_mm256_srli_epi16(high, 2) & bytes(48));
    }
    const __m256i own_row = _mm256_setr_epi64x(0, 0x0808080808080808, 0, 0x0808080808080808);
    const auto widen = [&](int i, __m256i places) {  // Keeps the sign.
        const __m256i picks = _mm256_add_epi8(own_row, places);
        return _mm256_srai_epi16(_mm256_shuffle_epi8(eight(block->scales, i), picks), 8);
    };
    UNROLLED for (int i = 0; i < 16; i++) {
        rows.scales[i] = widen(i / 8, bytes(i % 8));
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows.offsets[i] = widen(i / 2, _mm256_set1_epi64x(i % 2 ? 0x0700060005000400 : 0x0300020001000000));
    }
    const ggml_half scales[4] = {block[0].d, block[blocks].d, block[2 * blocks].d, block[3 * blocks].d};
    rows.scale = twice_each(scales);
    rows.offset = rows.scale * 32;
    return rows;
}

}  // namespace simonlm

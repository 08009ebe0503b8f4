// Vector types, and every operation that needs an intrinsic. The rest of the vector code uses the
// operators that GCC and clang define on these types.
#pragma once

// GCC 12's own AVX-512 header sets off this warning.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <initializer_list>

#define INLINE inline __attribute__((always_inline))
// A loop over an array of vectors must be unrolled for the array to live in registers.
#define UNROLL _Pragma("GCC unroll 16")

#if defined(ZEN4)
#define ISA zen4
#define INTRINSIC(name) _mm512_##name
#elif defined(__AVX512VNNI__)
#define ISA avx512_vnni
#define INTRINSIC(name) _mm512_##name
#elif defined(__AVXVNNI__)
#define ISA avx_vnni
#define INTRINSIC(name) _mm256_##name
#else
#define ISA avx2
#define INTRINSIC(name) _mm256_##name
#endif

namespace simonlm::ISA {

#if defined(__AVX512VNNI__)
constexpr int LANES = 16, REGISTERS = 32;
using Raw = __m512i;
using RawHalves = __m256i;
#else
constexpr int LANES = 8, REGISTERS = 16;
using Raw = __m256i;
using RawHalves = __m128i;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Halves = uint16_t __attribute__((vector_size(2 * LANES)));  // The bits of F16 values.

template <class Vector>
INLINE Vector load(const void * address) {
    Vector vector;
    std::memcpy(&vector, address, sizeof vector);
    return vector;
}

template <class Vector>
INLINE void store(void * address, Vector vector) {
    std::memcpy(address, &vector, sizeof vector);
}

INLINE Floats broadcast(float value) { return INTRINSIC(set1_ps)(value); }

INLINE Ints broadcast_word(const void * address) {
    return Ints(INTRINSIC(set1_epi32)(load<int32_t>(address)));
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
INLINE Floats to_floats(Halves values) { return INTRINSIC(cvtph_ps)(RawHalves(values)); }
INLINE Floats fma(Floats a, Floats b, Floats c) { return INTRINSIC(fmadd_ps)(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return INTRINSIC(max_ps)(a, b); }

// Load one signed byte into each lane.
INLINE Ints load_bytes(const void * address) {
    __m128i bytes = {};
    std::memcpy(&bytes, address, LANES);
    return Ints(INTRINSIC(cvtepi8_epi32)(bytes));
}

// Load one signed 16-bit value into each lane.
INLINE Ints load_shorts(const void * address) {
    return Ints(INTRINSIC(cvtepi16_epi32)(load<RawHalves>(address)));
}

// The bytes that the 16 values of a nibble stand for. A shuffle reads only its own 16 bytes of a
// vector, so they are repeated.
struct NibbleTable {
    constexpr NibbleTable(const int (&values)[16], int bias) {
        for (int i = 0; i < 4 * LANES; i++) bytes[i] = values[i % 16] + bias;
    }

    INLINE Words look_up(Words nibbles) const {
        return Words(INTRINSIC(shuffle_epi8)(load<Raw>(bytes), Raw(nibbles)));
    }

    uint8_t bytes[4 * LANES] = {};
};

// Prefetching never faults, so the address may lie beyond the end of an array.
INLINE void prefetch_to_l1(uintptr_t address) {
    _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0);
}

INLINE void prefetch_to_l2(uintptr_t address) {
    _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T1);
}

// The weights and the KV cache stream from memory. A Zen 4 reads them fastest into its L2 cache,
// and a Zen 5 into its L1. The level is part of the instruction, so Zen 4 has its own build.
#if defined(ZEN4)
constexpr bool STREAMS_TO_L2 = true;
#else
constexpr bool STREAMS_TO_L2 = false;
#endif

INLINE void prefetch_from_memory(uintptr_t address) {
    if (STREAMS_TO_L2) prefetch_to_l2(address);
    else prefetch_to_l1(address);
}

// Naming a `result` keeps the compiler from gathering a loop's prefetches at its start.
INLINE void prefetch_from_memory_after(uintptr_t address, Ints & result) {
    const char * line = reinterpret_cast<const char *>(address);
    if (STREAMS_TO_L2) asm volatile("prefetcht1 %1" : "+v"(result) : "m"(*line));
    else asm volatile("prefetcht0 %1" : "+v"(result) : "m"(*line));
}

// A CPU that lacks this instruction takes it for a no-op.
INLINE void prefetch_to_write(uintptr_t address) {
    asm volatile("prefetchw (%0)" : : "r"(address));
}

// `dot_bytes` adds to each lane the four products of its unsigned weights and signed inputs.
// `dot_shorts` adds the two products of its 16-bit values.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
constexpr bool HAS_VNNI = true;

// These are assembly because GCC copies the accumulator around each use of the intrinsic.
#if defined(__AVX512VNNI__)
#define VNNI(name) name " %2, %1, %0"
#else
#define VNNI(name) "%{vex%} " name " %2, %1, %0"
#endif

INLINE Ints dot_bytes(Ints sum, Words weights, Ints inputs) {
    asm(VNNI("vpdpbusd") : "+v"(sum) : "v"(weights), "v"(inputs));
    return sum;
}

INLINE Ints dot_shorts(Ints sum, Words a, Ints b) {
    asm(VNNI("vpdpwssd") : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE Ints widen(Ints sum) { return sum; }
// This is never called with VNNI, but a discarded `if constexpr` branch needs the name.
Ints dot_signed_bytes(Ints sum, Words weights, Ints inputs);
#else
constexpr bool HAS_VNNI = false;

// Keep the compiler from regrouping a chain of additions, which spills the products to memory.
INLINE Ints in_order(Ints sum) {
    asm volatile("" : "+x"(sum));
    return sum;
}

// Without VNNI, a lane holds two 16-bit sums until `widen` adds them. The sums may wrap around on
// the way, but must end within 16 bits, and a pair of products must always fit.
INLINE Ints dot_bytes(Ints sum, Words weights, Ints inputs) {
    const Raw pairs = _mm256_maddubs_epi16(Raw(weights), Raw(inputs));
    return in_order(Ints(_mm256_add_epi16(Raw(sum), pairs)));
}

INLINE Ints dot_shorts(Ints sum, Words a, Ints b) {
    return sum + Ints(_mm256_madd_epi16(Raw(a), Raw(b)));
}

INLINE Ints widen(Ints sum) { return Ints(_mm256_madd_epi16(Raw(sum), _mm256_set1_epi16(1))); }

// Add the products of signed weights as 32-bit sums, by moving each weight's sign to its input.
INLINE Ints dot_signed_bytes(Ints sum, Words weights, Ints inputs) {
    const Raw magnitudes = _mm256_abs_epi8(Raw(weights));
    const Raw signed_inputs = _mm256_sign_epi8(Raw(inputs), Raw(weights));
    return in_order(sum + widen(Ints(_mm256_maddubs_epi16(magnitudes, signed_inputs))));
}
#endif

#if defined(__AVX512VNNI__)
INLINE Ints add_bytes(Words a, Ints b) { return Ints(_mm512_add_epi8(Raw(a), Raw(b))); }
INLINE Ints negate_bytes(Ints bytes) { return Ints(_mm512_sub_epi8(Raw{}, Raw(bytes))); }

// The sum of (a + 128) b over the first `count` of 16 signed bytes.
INLINE int32_t biased_dot(const int8_t * a, const int8_t * b, int count) {
    const __m128i biased = _mm_xor_si128(load<__m128i>(a), _mm_set1_epi8(-128));
    __m128i sums = _mm_dpbusd_epi32(__m128i{}, biased, _mm_maskz_loadu_epi8((1 << count) - 1, b));
    sums = _mm_add_epi32(sums, _mm_srli_si128(sums, 8));
    sums = _mm_add_epi32(sums, _mm_srli_si128(sums, 4));
    return _mm_cvtsi128_si32(sums);
}

// A bit for each lane, which is set if any of its signed bytes is greater than `limit`.
INLINE uint32_t lanes_with_byte_above(Ints bytes, int8_t limit) {
    const Raw above = _mm512_movm_epi8(_mm512_cmpgt_epi8_mask(Raw(bytes), _mm512_set1_epi8(limit)));
    return _mm512_test_epi32_mask(above, above);
}
#endif

INLINE float max_lane(__m256 values) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    four = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_max_ss(four, _mm_movehdup_ps(four)));
}

#if defined(__AVX512VNNI__)
INLINE float max_lane(Floats values) {
    const __m256 low = _mm512_extractf32x8_ps(values, 0), high = _mm512_extractf32x8_ps(values, 1);
    return max_lane(_mm256_max_ps(low, high));
}
#endif

INLINE float sum_lanes(Floats values) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += values[lane];
    return sum;
}

// Store the sum of the lanes of each of four vectors.
INLINE void sum_lanes_of_four(const Floats (&vectors)[4], float * out) {
    __m256 eights[4];
    UNROLL for (int i = 0; i < 4; i++) {
#if defined(__AVX512VNNI__)
        eights[i] = _mm512_extractf32x8_ps(vectors[i], 0) + _mm512_extractf32x8_ps(vectors[i], 1);
#else
        eights[i] = vectors[i];
#endif
    }
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(eights[0], eights[1]),
                                         _mm256_hadd_ps(eights[2], eights[3]));
    store(out, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

// `count` is a multiple of 8.
INLINE float largest_magnitude(const float * values, int count) {
    __m256 magnitudes = {};
    for (int i = 0; i < count; i += 8) {
        const __m256 magnitude = _mm256_andnot_ps(_mm256_set1_ps(-0.f), load<__m256>(values + i));
        magnitudes = _mm256_max_ps(magnitudes, magnitude);
    }
    return max_lane(magnitudes);
}

INLINE float round_to_half(float value) {
    return _cvtsh_ss(_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT));
}

// Multiply 32 values by `factor`, and round them to the nearest integers.
INLINE void round_to_32_bytes(const float * values, float factor, int8_t * out) {
    __m256i rounded[4];
    UNROLL for (int i = 0; i < 4; i++) {
        rounded[i] = _mm256_cvtps_epi32(load<__m256>(values + 8 * i) * factor);
    }
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]),
                                             _mm256_packs_epi32(rounded[2], rounded[3]));
    // Packing works within 128-bit halves, which interleaves the words.
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    store(out, _mm256_permutevar8x32_epi32(bytes, order));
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

// Transpose four words of each of four rows. The strides count bytes.
INLINE void transpose_words(const char * from, size_t from_stride, char * to, size_t to_stride) {
    __m128 rows[4];
    UNROLL for (int i = 0; i < 4; i++) rows[i] = load<__m128>(from + i * from_stride);
    _MM_TRANSPOSE4_PS(rows[0], rows[1], rows[2], rows[3]);
    UNROLL for (int i = 0; i < 4; i++) store(to + i * to_stride, rows[i]);
}

// Transpose eight 16-bit values of each of 16 rows, from `column` on. The stride counts values.
INLINE void transpose_shorts(const uint16_t * const * rows, int column, uint16_t * to, int stride) {
    __m256i block[8];
    UNROLL for (int i = 0; i < 8; i++) {
        block[i] = _mm256_set_m128i(load<__m128i>(rows[8 + i] + column),
                                    load<__m128i>(rows[i] + column));
    }
    UNROLL for (int round = 0; round < 3; round++) {
        __m256i mixed[8];
        UNROLL for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi16(block[i], block[i + 4]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi16(block[i], block[i + 4]);
        }
        UNROLL for (int i = 0; i < 8; i++) block[i] = mixed[i];
    }
    UNROLL for (int i = 0; i < 8; i++) store(to + i * stride, block[i]);
}

// e to the power of x, for x of at most 0, to about one part in 4 million. Below -87 it gives 0.
INLINE Floats exp(Floats x) {
    // Adding 1.5 * 2^23 rounds to an integer, which is left in the sum's low bits.
    const Floats shifter = broadcast(0x1.8p23f);
    const Floats shifted = fma(x, broadcast(1.44269504f), shifter);
    const Floats n = shifted - shifter;
    // With ln 2 in two parts, x = n ln 2 + r. Then e^r comes from its Taylor series.
    const Floats r = fma(n, broadcast(-1.42860677e-6f), fma(n, broadcast(-0.693145752f), x));
    Floats series = broadcast(1.f / 720);
    UNROLL for (const float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) {
        series = fma(series, r, broadcast(term));
    }
    const Floats result = Floats(Words(series) + (Words(shifted) << 23));
    return x < -87.f ? Floats{} : result;
}

}  // namespace simonlm::ISA

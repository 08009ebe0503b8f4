// How to read each quantisation's repacked block. repack.h describes the layout.
//
// In every format, a weight is `scale * (quant - BIAS) - min`, and a group of neighbouring weights
// shares its scale and min. A format gives:
//   BLOCK, GROUP    the number of weights of a row in one block and in one group
//   quants(g, i, v) quants 4i to 4i + 3 of group g, as unsigned bytes, for the rows of vector v
//   scales(v, out)  the scale of each group, and the mins if HAS_MINS
#pragma once

#include "simd.h"

namespace simonlm::ISA {

constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;
// The kernels take a row's weights in slabs of this many: one K-quant block, or 8 smaller blocks.
constexpr int SLAB = 256;
constexpr int MAX_GROUPS = 16;

template <class Vector>
using Panel = Vector[PANEL_VECTORS];

struct SlabScales {
    Panel<Floats> scales[MAX_GROUPS];
    // A min is `min_scale` times a 16-bit integer. MIN_PAIRS says which two groups share a word.
    Panel<Words> mins[4];
    Panel<Floats> min_scale;
};

constexpr int MIN_PAIRS[4][2] = {{0, 2}, {1, 3}, {4, 6}, {5, 7}};

constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101; }

INLINE Floats low_half(Words words) { return to_floats(__builtin_convertvector(words, Halves)); }

struct Q4_0 {
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = 8;
    static constexpr bool HAS_MINS = false;

    Panel<Words> nibbles[4];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const {
        return nibbles[i % 4][v] >> (i / 4 * 4) & each_byte(15);
    }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

struct Q8_0 {
    // Without VNNI, products of 8-bit unsigned quants would saturate, so the quants stay signed.
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = HAS_VNNI ? 128 : 0;
    static constexpr bool HAS_MINS = false;

    Panel<Words> bytes[8];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const { return bytes[i][v] ^ each_byte(BIAS); }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

// The start of a Q4_K or Q5_K block: two F16 factors, then 8 scales and 8 mins of 6 bits each.
struct ScalesAndMins {
    Panel<Words> d_and_dmin;
    Panel<Words> packed[3];

    // `repeats` is the number of groups that share each of the 8 scales.
    INLINE void unpack(int v, SlabScales & out, int repeats) const {
        const Words a = packed[0][v], b = packed[1][v], c = packed[2][v];
        const Words scales[2] = {a & each_byte(63), (c & each_byte(15)) | (a >> 2 & each_byte(48))};
        const Words mins[2] = {b & each_byte(63),
                               (c >> 4 & each_byte(15)) | (b >> 2 & each_byte(48))};
        const Floats d = low_half(d_and_dmin[v]);
        UNROLL for (int group = 0; group < 8 * repeats; group++) {
            const int i = group / repeats;
            out.scales[group][v] = d * to_floats(Ints(scales[i / 4] >> (i % 4 * 8) & 255));
        }
        UNROLL for (int pair = 0; pair < 4; pair++) {
            out.mins[pair][v] = mins[pair / 2] >> (pair % 2 * 8) & 0x00ff00ff;
        }
        out.min_scale[v] = -low_half(d_and_dmin[v] >> 16);
    }
};

struct Q4_K {
    static constexpr int BLOCK = 256, GROUP = 32, BIAS = 0;
    static constexpr bool HAS_MINS = true;

    ScalesAndMins header;
    Panel<Words> nibbles[32];

    INLINE Words quants(int g, int i, int v) const {
        return nibbles[g / 2 * 8 + i][v] >> (g % 2 * 4) & each_byte(15);
    }

    INLINE void scales(int v, SlabScales & out, int) const { header.unpack(v, out, 1); }
};

struct Q5_K {
    // Without VNNI, the sums over 32 weights would overflow 16 bits, so each scale has two groups.
    static constexpr int BLOCK = 256, GROUP = HAS_VNNI ? 32 : 16, BIAS = 0;
    static constexpr bool HAS_MINS = true;

    ScalesAndMins header;
    Panel<Words> high_bits[8];
    Panel<Words> nibbles[32];

    INLINE Words quants(int g, int i, int v) const {
        const int sub_block = g * GROUP / 32, word = g * GROUP % 32 / 4 + i;
        const Words low = nibbles[sub_block / 2 * 8 + word][v] >> (sub_block % 2 * 4);
        const Words high = high_bits[word][v] >> sub_block << 4;
        return (low & each_byte(15)) | (high & each_byte(16));
    }

    INLINE void scales(int v, SlabScales & out, int) const { header.unpack(v, out, 32 / GROUP); }
};

struct Q6_K {
    static constexpr int BLOCK = 256, GROUP = 16, BIAS = 32;
    static constexpr bool HAS_MINS = false;

    Panel<Words> nibbles[32];
    Panel<Words> high_bits[16];
    Panel<Words> signed_scales[4];
    Panel<Halves> d;

    INLINE Words quants(int g, int i, int v) const {
        const int half = g / 8, quarter = g / 2 % 4;
        const Words low = nibbles[half * 16 + g % 4 * 4 + i][v] >> (quarter / 2 * 4);
        const Words high = high_bits[half * 8 + g % 2 * 4 + i][v] >> (quarter * 2) << 4;
        return (low & each_byte(15)) | (high & each_byte(48));
    }

    INLINE void scales(int v, SlabScales & out, int) const {
        const Floats factor = to_floats(d[v]);
        UNROLL for (int group = 0; group < 16; group++) {
            const Ints scale = Ints(signed_scales[group / 4][v] << (24 - group % 4 * 8)) >> 24;
            out.scales[group][v] = factor * to_floats(scale);
        }
    }
};

}  // namespace simonlm::ISA

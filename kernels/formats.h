// How to read each quantisation's repacked block. repack.h describes the layout.
//
// In every format, a weight is `scale * (quant - BIAS) - min`, and a group of neighbouring weights
// shares its scale and min. A format gives:
//   LAYOUT          its ggml type, and the parts of its block there
//   BLOCK, GROUP    the number of weights of a row in one block and in one group
//   quants(g, i, v) quants 4i to 4i + 3 of group g, as unsigned bytes, for the rows of vector v
//   scales(v, out)  the scale of each group, and the mins if HAS_MINS
// A format with neither a bias nor mins gives signed bytes. A new format also goes in `Formats`.
#pragma once

#include "ggml_abi.h"
#include "simd.h"

namespace simonlm::ISA {

constexpr int PANEL_VECTORS = 2;
constexpr int PANEL_ROWS = PANEL_VECTORS * LANES;
// The kernels take a row's weights in slabs of this many: one K-quant block, or 8 smaller blocks.
constexpr int SLAB = 256;
constexpr int MAX_GROUPS = 16;

template <class Vector>
using Panel = Vector[PANEL_VECTORS];

// A block in ggml's layout is whole words, and perhaps a lone scale before or after them.
// A repacked block holds its rows' lone scales after all the words.
struct BlockLayout {
    Type type;
    int bytes_before, words, bytes_after;

    constexpr int scale_bytes() const { return bytes_before + bytes_after; }
    constexpr int scale_offset() const { return bytes_before ? 0 : 4 * words; }
    constexpr size_t bytes() const { return 4 * words + scale_bytes(); }
};

struct SlabScales {
    Panel<Floats> scales[MAX_GROUPS];
    // A min is `min_scale` times a 16-bit integer. MIN_PAIRS says which two groups share a word.
    Panel<Words> mins[4];
    Panel<Floats> min_scale;
};

constexpr int MIN_PAIRS[4][2] = {{0, 2}, {1, 3}, {4, 6}, {5, 7}};

constexpr uint32_t each_byte(uint32_t value) { return value * 0x01010101; }

INLINE Floats low_half(Words words) { return to_floats(__builtin_convertvector(words, Halves)); }

// Word i of 32 quants whose first 16 are the low nibbles of four words, and the rest the high ones.
INLINE Words split_nibbles(const Panel<Words> * words, int i, int v) {
    return words[i % 4][v] >> (i / 4 * 4) & each_byte(15);
}

// Without VNNI, products of 8-bit unsigned quants would saturate, so such quants stay signed.
constexpr int BYTE_BIAS = HAS_VNNI ? 128 : 0;

struct Q4_0 {
    static constexpr BlockLayout LAYOUT = {Type::Q4_0, 2, 4, 0};
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = 8;
    static constexpr bool HAS_MINS = false;

    Panel<Words> nibbles[4];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const { return split_nibbles(nibbles, i, v); }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

struct Q5_0 {
    static constexpr BlockLayout LAYOUT = {Type::Q5_0, 2, 5, 0};
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = 16;
    static constexpr bool HAS_MINS = false;

    Panel<Words> high_bits;  // Repacking moves the bit of quant 4i + k to bit i of byte k.
    Panel<Words> nibbles[4];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const {
        const Words high = i < 4 ? high_bits[v] << (4 - i) : high_bits[v] >> (i - 4);
        return split_nibbles(nibbles, i, v) | (high & each_byte(16));
    }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

struct Q8_0 {
    static constexpr BlockLayout LAYOUT = {Type::Q8_0, 2, 8, 0};
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = BYTE_BIAS;
    static constexpr bool HAS_MINS = false;

    Panel<Words> bytes[8];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const { return bytes[i][v] ^ each_byte(BIAS); }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

// Its size is no multiple of a vector's, so its blocks aren't aligned.
struct __attribute__((packed)) MXFP4 {
    static constexpr BlockLayout LAYOUT = {Type::MXFP4, 1, 4, 0};
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = 12;
    static constexpr bool HAS_MINS = false;
    // These are twice the values of a 4-bit float, which makes them integers.
    static constexpr NibbleTable VALUES = {
        {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, BIAS};

    Panel<Words> nibbles[4];
    uint8_t exponents[PANEL_ROWS];

    INLINE Words quants(int, int i, int v) const {
        return VALUES.look_up(nibbles[i % 4][v] >> (i / 4 * 4) & each_byte(15));
    }

    // The scale is 2^(e - 128), which is a subnormal float when e is 0 or 1.
    INLINE void scales(int v, SlabScales & out, int group) const {
        const Ints e = load_bytes(exponents + v * LANES) & 255;
        out.scales[group][v] = Floats(e < 2 ? (e + 1) << 21 : (e - 1) << 23);
    }
};

constexpr NibbleTable IQ4_VALUES = {
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, BYTE_BIAS};

struct IQ4_NL {
    static constexpr BlockLayout LAYOUT = {Type::IQ4_NL, 2, 4, 0};
    static constexpr int BLOCK = 32, GROUP = 32, BIAS = BYTE_BIAS;
    static constexpr bool HAS_MINS = false;

    Panel<Words> nibbles[4];
    Panel<Halves> d;

    INLINE Words quants(int, int i, int v) const {
        return IQ4_VALUES.look_up(split_nibbles(nibbles, i, v));
    }

    INLINE void scales(int v, SlabScales & out, int group) const {
        out.scales[group][v] = to_floats(d[v]);
    }
};

struct IQ4_XS {
    static constexpr BlockLayout LAYOUT = {Type::IQ4_XS, 0, 34, 0};
    static constexpr int BLOCK = 256, GROUP = 32, BIAS = BYTE_BIAS;
    static constexpr bool HAS_MINS = false;

    Panel<Words> d_and_high_scales, low_scales;
    Panel<Words> nibbles[32];

    INLINE Words quants(int g, int i, int v) const {
        return IQ4_VALUES.look_up(split_nibbles(nibbles + 4 * g, i, v));
    }

    INLINE void scales(int v, SlabScales & out, int) const {
        const Floats d = low_half(d_and_high_scales[v]);
        UNROLL for (int group = 0; group < 8; group++) {
            const Words low = low_scales[v] >> (4 * group) & 15;
            const Words high = d_and_high_scales[v] >> (12 + 2 * group) & 48;
            out.scales[group][v] = d * to_floats(Ints(low | high) - 32);
        }
    }
};

struct Q3_K {
    static constexpr BlockLayout LAYOUT = {Type::Q3_K, 0, 27, 2};
    static constexpr int BLOCK = 256, GROUP = 16, BIAS = 4;
    static constexpr bool HAS_MINS = false;

    Panel<Words> high_bits[8];
    Panel<Words> low_bits[16];
    Panel<Words> low_scales[2], high_scales;
    Panel<Halves> d;

    INLINE Words quants(int g, int i, int v) const {
        const int word = g % 2 * 4 + i;
        const Words low = low_bits[g / 8 * 8 + word][v] >> (g / 2 % 4 * 2);
        const Words high = high_bits[word][v] >> (g / 2) << 2;
        return (low & each_byte(3)) | (high & each_byte(4));
    }

    INLINE void scales(int v, SlabScales & out, int) const {
        const Floats factor = to_floats(d[v]);
        UNROLL for (int group = 0; group < 16; group++) {
            const int word = group / 4;
            const Words low = low_scales[word % 2][v] >> (word / 2 * 4) & each_byte(15);
            const Words high = high_scales[v] >> (word * 2) << 4 & each_byte(48);
            const Ints scale = Ints((low | high) >> (group % 4 * 8) & 255) - 32;
            out.scales[group][v] = factor * to_floats(scale);
        }
    }
};

// The start of a Q4_K or Q5_K block: two F16 factors, then 8 scales and 8 mins of 6 bits each.
struct ScalesAndMins {
    Panel<Words> d_and_dmin;
    Panel<Words> packed[3];

    // `repeats` groups share each of the 8 scales, and the odd scales are divided by `odd_divisor`.
    INLINE void unpack(int v, SlabScales & out, int repeats, float odd_divisor = 1) const {
        const Words a = packed[0][v], b = packed[1][v], c = packed[2][v];
        const Words scales[2] = {a & each_byte(63), (c & each_byte(15)) | (a >> 2 & each_byte(48))};
        const Words mins[2] = {b & each_byte(63),
                               (c >> 4 & each_byte(15)) | (b >> 2 & each_byte(48))};
        const Floats d = low_half(d_and_dmin[v]);
        UNROLL for (int group = 0; group < 8 * repeats; group++) {
            const int i = group / repeats;
            const Floats factor = i % 2 ? d / odd_divisor : d;
            out.scales[group][v] = factor * to_floats(Ints(scales[i / 4] >> (i % 4 * 8) & 255));
        }
        UNROLL for (int pair = 0; pair < 4; pair++) {
            out.mins[pair][v] = mins[pair / 2] >> (pair % 2 * 8) & 0x00ff00ff;
        }
        out.min_scale[v] = -low_half(d_and_dmin[v] >> 16);
    }
};

struct Q4_K {
    static constexpr BlockLayout LAYOUT = {Type::Q4_K, 0, 36, 0};
    static constexpr int BLOCK = 256, GROUP = 32, BIAS = 0;
    static constexpr bool HAS_MINS = true;

    ScalesAndMins header;
    Panel<Words> nibbles[32];

    // With VNNI, an odd group's high nibbles are masked but not shifted, since a shift competes
    // with the products for a pipeline. That makes its quants 16 times too large, and `scales`
    // divides by 16, which is exact. Without VNNI, such quants would overflow the 16-bit sums.
    INLINE Words quants(size_t g, int i, int v) const {
        const Words both = nibbles[g / 2 * 8 + i][v];
        const int shift = g % 2 * 4;
        return HAS_VNNI ? both & (each_byte(15) << shift) : (both >> shift) & each_byte(15);
    }

    INLINE void scales(int v, SlabScales & out, int) const {
        header.unpack(v, out, 1, HAS_VNNI ? 16 : 1);
    }
};

struct Q5_K {
    static constexpr BlockLayout LAYOUT = {Type::Q5_K, 0, 44, 0};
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
    static constexpr BlockLayout LAYOUT = {Type::Q6_K, 0, 52, 2};
    static constexpr int BLOCK = 256, GROUP = 16, BIAS = 32;
    static constexpr bool HAS_MINS = false;

    // Repacking regroups the bits, which halves the work of unpacking them. A group's first 12
    // quants are the low 6 bits of three words' bytes, and its last 4 are in their high bits.
    Panel<Words> groups[16][3];
    Panel<Words> signed_scales[4];
    Panel<Halves> d;

    INLINE Words quants(int g, int i, int v) const {
        const Panel<Words> * words = groups[g];
        if (i < 3) return words[i][v] & each_byte(63);
        return last_quants(words[0][v], words[1][v], words[2][v]);
    }

    template <class Word>
    static INLINE Word last_quants(Word a, Word b, Word c) {
        return (a >> 6 & each_byte(3)) | (b >> 4 & each_byte(12)) | (c >> 2 & each_byte(48));
    }

    INLINE void scales(int v, SlabScales & out, int) const {
        const Floats factor = to_floats(d[v]);
        UNROLL for (int group = 0; group < 16; group++) {
            const Ints scale = Ints(signed_scales[group / 4][v] << (24 - group % 4 * 8)) >> 24;
            out.scales[group][v] = factor * to_floats(scale);
        }
    }
};

template <class... Format>
struct FormatList {
    static_assert(((sizeof(Format) == PANEL_ROWS * Format::LAYOUT.bytes()) && ...));
    static constexpr BlockLayout LAYOUTS[] = {Format::LAYOUT...};

    // Call `function` with a null pointer to the format of `type`.
    template <class Function>
    static void visit(Type type, Function function) {
        ((Format::LAYOUT.type == type ? function(static_cast<Format *>(nullptr)) : void()), ...);
    }
};

using Formats = FormatList<Q4_0, Q5_0, Q8_0, MXFP4, IQ4_NL, IQ4_XS, Q3_K, Q4_K, Q5_K, Q6_K>;

}  // namespace simonlm::ISA

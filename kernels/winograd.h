// Q4_K's products with many tokens, for a CPU that can add vectors while it multiplies others.
//
// Winograd's inner product trades a multiplication for two additions:
//   w0 x0 + w1 x1 = (w1 + x0) (w0 + x1) - w0 w1 - x0 x1
// The last two terms depend only on the weights or only on the inputs, so they are computed once.
// AMD's cores have four vector pipelines, of which two multiply, so pairing some of a group's words
// puts the others to work. The integer sums are the same as without pairing, and so are the
// results of finite inputs.
//
// Q5_K and Q6_K would gain little, since their larger quants leave less room for the inputs.
#pragma once

#include "panel.h"

#if defined(__AVX512VNNI__)
namespace simonlm::ISA {

// A group's word i is a w0, and word i + PARTNER is its w1. Three pairs balance the pipelines.
constexpr int PAIRS = 3, PARTNER = 4;
// A bit for each of a slab's words, which is set if the word is in a pair.
constexpr uint64_t PAIRED_WORD_BITS = ((1 << PAIRS) - 1) * uint64_t(0x1111111111111111);
// A larger input and a quant may add up to more than a signed byte holds.
constexpr int MAX_PAIRED_INPUT = 127 - 15;
// `dot_bytes` takes its first factor unsigned, so this is added to w1 + x0.
constexpr uint32_t UNSIGNED_BIAS = each_byte(128);
// Adding an integer within 2^22 of zero to this float's bits adds it to the float's value. A sum
// that starts from those bits needs no conversion.
constexpr float FLOAT_ORIGIN = 0x1.8p23f;

// These are Q4_K's blocks. Q4_K leaves high nibbles in place, where adding an input would overflow,
// so here they are shifted down.
struct PairedQ4_K : Q4_K {
    INLINE Words quants(size_t g, int i, int v) const {
        return nibbles[g / 2 * 8 + i][v] >> (g % 2 * 4) & each_byte(15);
    }

    INLINE void scales(int v, SlabScales & out, int) const { header.unpack(v, out, 1); }
};

template <>
struct InputSlab<PairedQ4_K> : InputSlab<Q4_K> {
    float input_terms[8];  // For each group, FLOAT_ORIGIN plus the sum of (x0 + 128) x1.
    uint64_t too_large;    // A bit for each word. A group with any of its bits set isn't paired.
};

INLINE uint64_t find_too_large(const int8_t * quants) {
    uint64_t words = 0;
    UNROLL for (int word = 0; word < SLAB / 4; word += LANES) {
        const Ints inputs = load<Ints>(quants + 4 * word);
        words |= uint64_t(lanes_with_byte_above(inputs, MAX_PAIRED_INPUT)) << word;
    }
    return words & PAIRED_WORD_BITS;
}

template <>
inline void quantise_slab(const float * values, int count, InputSlab<PairedQ4_K> & out) {
    out.scales[0] = quantise_block<SLAB>(values, out.quants);
    out.too_large = find_too_large(out.quants);
    // Only large positive inputs overflow. Negating the quants and their scale leaves the products
    // as they are, and makes the slab's extreme -127.
    if (out.too_large) {
        for (int i = 0; i < SLAB; i += sizeof(Ints)) {
            store(out.quants + i, negate_bytes(load<Ints>(out.quants + i)));
        }
        out.scales[0] = -out.scales[0];
        out.too_large = find_too_large(out.quants);
    }
    set_offsets<Q4_K>(count, out);
    UNROLL for (int group = 0; group < 8; group++) {
        const int8_t * x0 = out.quants + group * Q4_K::GROUP;
        out.input_terms[group] = FLOAT_ORIGIN + biased_dot(x0, x0 + 4 * PARTNER, 4 * PAIRS);
    }
}

// This is like an UnpackedSlab, with UNSIGNED_BIAS on each w1. Adding that in a second pass over an
// UnpackedSlab measured 2% slower on batches of 10 to 16 tokens.
struct PairedSlab : SharedSlab {
    Panel<Words> words[8][8];
    // For each group, FLOAT_ORIGIN's bits less the sum of (w1 + 128) w0.
    Panel<Ints> weight_terms[8];

    static constexpr uint32_t bias(int i) {
        return i >= PARTNER && i < PARTNER + PAIRS ? UNSIGNED_BIAS : 0;
    }

    INLINE PairedSlab(PackedSlab<PairedQ4_K> packed, int groups, int lines_per_group)
        : SharedSlab{lines_per_group} {
        UNROLL for (int group = 0; group < groups; group++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                UNROLL for (int i = 0; i < 8; i++) {
                    words[group][i][v] = packed.quants(group, i, v) | bias(i);
                }
                Ints sum = {};
                UNROLL for (int i = 0; i < PAIRS; i++) {
                    sum = dot_bytes(sum, words[group][PARTNER + i][v], Ints(words[group][i][v]));
                }
                weight_terms[group][v] = Ints(broadcast(FLOAT_ORIGIN)) - sum;
            }
        }
    }

    INLINE Words quants(unsigned group, int i, int v) const { return words[group][i][v] ^ bias(i); }
};

template <int TOKENS>
class PairedTile : public Tile<TOKENS, PairedQ4_K> {
    using Plain = Tile<TOKENS, PairedQ4_K>;

public:
    INLINE PairedTile(const InputSlab<PairedQ4_K> * slab_inputs, const int32_t * tokens)
        : Plain(slab_inputs, tokens) {
        UNROLL for (int t = 0; t < TOKENS; t++) too_large_ |= this->inputs[t]->too_large;
    }

    // A lone tile isn't paired, since it would have to prepare the weights' terms for itself.
    using Plain::sum_group;

    INLINE void sum_group(const PairedSlab & slab, int group, uintptr_t & ahead,
                          Panel<Floats> * out) const {
        const bool can_pair = (too_large_ >> (8 * group) & 255) == 0;
        if (__builtin_expect(!can_pair, false)) return Plain::sum_group(slab, group, ahead, out);
        Panel<Ints> sums[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) sums[t][v] = slab.weight_terms[group][v];
        }
        slab.prefetch(ahead, 0, sums[0][0]);
        const Panel<Words> * words = slab.words[group];
        UNROLL for (int i = PAIRS; i < PARTNER; i++) {
            this->add_word(words[i], group, i, sums);
            this->add_word(words[PARTNER + i], group, PARTNER + i, sums);
        }
        UNROLL for (int i = 0; i < PAIRS; i++) {
            add_pair(words[i], words[PARTNER + i], group, i, sums);
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Floats input_term = broadcast(this->inputs[t]->input_terms[group]);
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                out[t][v] = Floats(sums[t][v]) - input_term;
            }
        }
    }

private:
    INLINE void add_pair(const Panel<Words> & w0, const Panel<Words> & w1, int group, int i,
                         Panel<Ints> * sums) const {
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Ints x0 = this->input_word(t, group, i);
            const Ints x1 = this->input_word(t, group, PARTNER + i);
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                const Words first = Words(add_bytes(w1[v], x0));
                sums[t][v] = dot_bytes(sums[t][v], first, add_bytes(w0[v], x1));
            }
        }
    }

    uint64_t too_large_ = 0;
};

template <>
struct Tiling<PairedQ4_K> {
    using Shared = PairedSlab;
    template <int TOKENS>
    using TileOf = PairedTile<TOKENS>;
};

}  // namespace simonlm::ISA
#endif

// The inner loops of a matrix product: one panel of weights times a run of tokens.
//
// Each group's integer sum is the one that ggml computes. A token's result never depends on the
// other tokens of its batch, since every path does the same arithmetic in the same order.
#pragma once

#include <algorithm>

#include "inputs.h"
#include "work.h"

namespace simonlm::ISA {

// A tile is as many tokens as have their sums in registers at once. A lone tile may be larger,
// since a few spills cost less than unpacking the slab.
constexpr int MAX_TILE_TOKENS = REGISTERS == 32 ? 6 : 4;
constexpr int MAX_LONE_TILE_TOKENS = REGISTERS == 32 ? 8 : 5;

// How far ahead of the arithmetic the weights are prefetched. These distances measured fastest.
constexpr int prefetch_bytes(int tokens) {
    return tokens <= 2 && !STREAMS_TO_L2 ? 6 * 1024 : 12 * 1024;
}

// Prefetches into the L2 cache seem to be dropped while memory is busy. So a lone tile asks for
// each line several times, at distances that are RETRY_BYTES apart.
constexpr int PREFETCH_TRIES = STREAMS_TO_L2 ? 4 : 1, RETRY_BYTES = 3 * 1024;

template <class Format>
constexpr int GROUPS_PER_BLOCK = Format::BLOCK / Format::GROUP;

// Only a row of 32-weight blocks can end in a short slab.
template <class Format>
INLINE int blocks_in_slab(int64_t columns_left) {
    if (Format::BLOCK == SLAB) return 1;
    return std::min<int64_t>(columns_left, SLAB) / Format::BLOCK;
}

// Reads quants from the repacked blocks, unpacking them in registers. This suits a single tile.
template <class Format>
struct PackedSlab {
    const Format * blocks;

    // The tile prefetches as many lines as it reads, and evenly: the CPU may drop those of a burst.
    INLINE void prefetch(uintptr_t & ahead, int word, Ints & sum) const {
        constexpr int LINES = ceil_div(sizeof(Format) / GROUPS_PER_BLOCK<Format>, CACHE_LINE);
        constexpr int WORDS = Format::GROUP / 4;
        UNROLL for (int line = LINES * word / WORDS; line < LINES * (word + 1) / WORDS; line++) {
            UNROLL for (int retry = 0; retry < PREFETCH_TRIES; retry++) {
                prefetch_from_memory_after(ahead - retry * RETRY_BYTES, sum);
            }
            ahead += CACHE_LINE;
        }
    }

    INLINE Words quants(unsigned group, int i, int v) const {
        constexpr unsigned GROUPS = GROUPS_PER_BLOCK<Format>;
        return blocks[group / GROUPS].quants(group % GROUPS, i, v);
    }
};

// The base of the slabs that several tiles read. Those tiles take turns to prefetch the weights.
struct SharedSlab {
    int lines_per_group;  // How many cache lines a tile prefetches for each group.

    INLINE void prefetch(uintptr_t & ahead, int word, Ints &) const {
        if (word > 0) return;
        for (int line = 0; line < lines_per_group; line++, ahead += CACHE_LINE) {
            prefetch_from_memory(ahead);
        }
    }
};

// Holds a slab's quants as bytes in the L1 cache, so that many tiles unpack them only once.
template <class Format>
struct UnpackedSlab : SharedSlab {
    static constexpr int GROUP_WORDS = Format::GROUP / 4;
    Panel<Words> words[SLAB / Format::GROUP][GROUP_WORDS];

    INLINE UnpackedSlab(PackedSlab<Format> packed, int groups, int lines_per_group)
        : SharedSlab{lines_per_group} {
        UNROLL for (int group = 0; group < groups; group++) {
            UNROLL for (int i = 0; i < GROUP_WORDS; i++) {
                UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                    words[group][i][v] = packed.quants(group, i, v);
                }
            }
        }
    }

    INLINE Words quants(unsigned group, int i, int v) const { return words[group][i][v]; }
};

// What the tiles of one slab share.
template <class Format>
struct SlabWork {
    SlabScales weights;
    int groups;
    const InputSlab<Format> * inputs;
    uintptr_t ahead;  // The cache line to prefetch next.
};

template <class Format>
constexpr bool SIGNED_QUANTS = Format::BIAS == 0 && !Format::HAS_MINS;

// A tile's inputs to one slab, whose products it sums one group at a time.
template <int TOKENS, class Format>
struct Tile {
    const InputSlab<Format> * inputs[TOKENS];

    // `tokens` are indexes into the slab's inputs.
    INLINE Tile(const InputSlab<Format> * slab_inputs, const int32_t * tokens) {
        UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = slab_inputs + tokens[t];
    }

    INLINE Ints input_word(int t, int group, int i) const {
        return broadcast_word(inputs[t]->quants + group * Format::GROUP + 4 * i);
    }

    // Add the products of a group's word `i`, which is four weights of each row.
    INLINE void add_word(const Panel<Words> & quants, int group, int i, Panel<Ints> * sums) const {
        UNROLL for (int t = 0; t < TOKENS; t++) {
            const Ints four = input_word(t, group, i);
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                if constexpr (SIGNED_QUANTS<Format>) {
                    sums[t][v] = dot_signed_bytes(sums[t][v], quants[v], four);
                } else {
                    sums[t][v] = dot_bytes(sums[t][v], quants[v], four);
                }
            }
        }
    }

    template <class Slab>
    INLINE void sum_group(const Slab & slab, int group, uintptr_t & ahead,
                          Panel<Floats> * out) const {
        Panel<Ints> sums[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                sums[t][v] = Format::BIAS ? broadcast_word(inputs[t]->offsets + group) : Ints{};
            }
        }
        UNROLL for (int i = 0; i < Format::GROUP / 4; i++) {
            slab.prefetch(ahead, i, sums[0][0]);
            Panel<Words> quants;
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) quants[v] = slab.quants(group, i, v);
            add_word(quants, group, i, sums);
        }
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                out[t][v] = to_floats(SIGNED_QUANTS<Format> ? sums[t][v] : widen(sums[t][v]));
            }
        }
    }
};

// The slab that a format's tiles share, and the tiles themselves. winograd.h specialises this.
template <class Format>
struct Tiling {
    using Shared = UnpackedSlab<Format>;
    template <int TOKENS>
    using TileOf = Tile<TOKENS, Format>;
};

// Add a slab's products to `totals`.
template <int TOKENS, class Format, class Slab>
INLINE void multiply_tile(const Slab & slab, SlabWork<Format> & work, const int32_t * tokens,
                          Panel<Floats> * totals) {
    constexpr bool ONE_INPUT_SCALE = Format::BLOCK == SLAB;
    const int groups = ONE_INPUT_SCALE ? GROUPS_PER_BLOCK<Format> : work.groups;
    const typename Tiling<Format>::template TileOf<TOKENS> tile(work.inputs, tokens);
    const auto & inputs = tile.inputs;

    Panel<Floats> scaled[TOKENS] = {};
    if constexpr (Format::HAS_MINS) {
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                Ints sum = {};
                UNROLL for (int pair = 0; pair < 4; pair++) {
                    const Ints input_sums = broadcast_word(inputs[t]->offsets + pair);
                    sum = dot_shorts(sum, work.weights.mins[pair][v], input_sums);
                }
                scaled[t][v] = to_floats(sum) * work.weights.min_scale[v];
            }
        }
    }

    uintptr_t ahead = work.ahead;
#pragma GCC unroll 1
    for (int group = 0; group < groups; group++) {
        Panel<Floats> sums[TOKENS];
        tile.sum_group(slab, group, ahead, sums);
        UNROLL for (int t = 0; t < TOKENS; t++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                Floats scale = work.weights.scales[group][v];
                if (!ONE_INPUT_SCALE) scale *= inputs[t]->scales[group];
                scaled[t][v] = fma(sums[t][v], scale, scaled[t][v]);
            }
        }
    }
    work.ahead = ahead;

    UNROLL for (int t = 0; t < TOKENS; t++) {
        const Floats input_scale = broadcast(ONE_INPUT_SCALE ? inputs[t]->scales[0] : 1);
        UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
            totals[t][v] = fma(scaled[t][v], input_scale, totals[t][v]);
        }
    }
}

// Run the tile of `count` tokens, which is between MIN_TOKENS and TOKENS.
template <int MIN_TOKENS, int TOKENS, class Format, class Slab>
INLINE void multiply_tile_of(int count, const Slab & slab, SlabWork<Format> & work,
                             const int32_t * tokens, Panel<Floats> * totals) {
    if constexpr (TOKENS > MIN_TOKENS) {
        if (count < TOKENS) {
            return multiply_tile_of<MIN_TOKENS, TOKENS - 1>(count, slab, work, tokens, totals);
        }
    }
    multiply_tile<TOKENS>(slab, work, tokens, totals);
}

// A product's inputs in the work buffer. Quantised ones are ordered by slab and then by token.
struct Inputs {
    void * data;
    int64_t tokens, columns;
};

// Where a panel's totals will be copied to: a part of each token's row of the result.
struct Destination {
    float * start;
    int64_t stride;
    const int32_t * indexes;

    INLINE float * row(int token) const { return start + indexes[token] * stride; }

    INLINE void prefetch(int token) const {
        for (size_t at = 0; at < sizeof(Panel<Floats>); at += CACHE_LINE) {
            prefetch_to_write(reinterpret_cast<uintptr_t>(row(token)) + at);
        }
    }
};

// The parts of a product that depend on the weights' type.
struct Operands {
    size_t (*input_bytes)(int64_t tokens, int64_t columns);
    // Take `count` values of a token's row from `column` on, which are one slab.
    void (*prepare)(const Inputs &, int64_t token, const float * row, int64_t column, int count);
    // Set `totals` to the products of a panel with each of `count` tokens. The destination is only
    // prefetched.
    void (*multiply)(const Inputs &, const char * panel, int rows, const int32_t * tokens,
                     int count, Panel<Floats> * totals, const Destination &);
};

template <class Format>
void multiply_panel(const Format * blocks, const Inputs & inputs, const int32_t * tokens, int count,
                    Panel<Floats> * totals, const Destination & destination) {
    constexpr int SLAB_BLOCKS = SLAB / Format::BLOCK, SLAB_GROUPS = SLAB / Format::GROUP;
    constexpr int SLAB_LINES = ceil_div(SLAB_BLOCKS * sizeof(Format), CACHE_LINE);
    // Tiles are as even as possible, since a small one leaves the CPU's pipelines idle.
    const int tiles = count <= MAX_LONE_TILE_TOKENS ? 1 : ceil_div(count, MAX_TILE_TOKENS);
    const int small_tile = count / tiles, large_tiles = count % tiles;
    // Prefetches are spread over all of a slab's tiles, so that memory and arithmetic overlap.
    const int lines_per_group = ceil_div(SLAB_LINES, tiles * SLAB_GROUPS);

    std::memset(totals, 0, count * sizeof *totals);
    SlabWork<Format> work;
    work.inputs = static_cast<const InputSlab<Format> *>(inputs.data);
    for (int64_t column = 0; column < inputs.columns; column += SLAB) {
        const int slab_blocks = blocks_in_slab<Format>(inputs.columns - column);
        work.groups = slab_blocks * GROUPS_PER_BLOCK<Format>;
        for (int block = 0; block < slab_blocks; block++) {
            UNROLL for (int v = 0; v < PANEL_VECTORS; v++) {
                blocks[block].scales(v, work.weights, block);
            }
        }
        work.ahead = reinterpret_cast<uintptr_t>(blocks) + prefetch_bytes(count);
        const uintptr_t ahead_end = work.ahead + slab_blocks * sizeof(Format);
        const PackedSlab<Format> packed = {blocks};
        if (tiles == 1) {
            for (int t = 0; column == 0 && t < count; t++) destination.prefetch(t);
            multiply_tile_of<1, MAX_LONE_TILE_TOKENS>(count, packed, work, tokens, totals);
        } else {
            typename Tiling<Format>::Shared unpacked(packed, work.groups, lines_per_group);
            for (int tile = 0, done = 0; tile < tiles; tile++) {
                const int size = small_tile + (tile < large_tiles ? 1 : 0);
                if (work.ahead >= ahead_end) unpacked.lines_per_group = 0;
                if (column == 0) {  // Spread over the tiles, these misses overlap the arithmetic.
                    for (int t = done; t < done + size; t++) destination.prefetch(t);
                }
                multiply_tile_of<(MAX_TILE_TOKENS + 1) / 2, MAX_TILE_TOKENS>(
                    size, unpacked, work, tokens + done, totals + done);
                done += size;
            }
        }
        blocks += slab_blocks;
        work.inputs += inputs.tokens;
    }
}

template <class Format>
struct QuantisedOperands {
    static size_t input_bytes(int64_t tokens, int64_t columns) {
        return tokens * ceil_div(columns, SLAB) * sizeof(InputSlab<Format>);
    }

    static void prepare(const Inputs & inputs, int64_t token, const float * row, int64_t column,
                        int count) {
        auto * slabs = static_cast<InputSlab<Format> *>(inputs.data);
        quantise_slab(row + column, count, slabs[column / SLAB * inputs.tokens + token]);
    }

    // A repacked panel is always whole, so its number of rows isn't needed.
    static void multiply(const Inputs & inputs, const char * panel, int, const int32_t * tokens,
                         int count, Panel<Floats> * totals, const Destination & destination) {
        const Format * blocks = reinterpret_cast<const Format *>(panel);
        multiply_panel(blocks, inputs, tokens, count, totals, destination);
    }
};

}  // namespace simonlm::ISA

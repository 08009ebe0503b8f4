// The inner loops of flash attention, on one tile of the KV cache.
//
// A tile's keys and values are copied into the L1 cache once, and then serve every query head of
// their KV head and every token of a block. Both products are then the same small matrix product.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"
#include "work.h"

namespace simonlm::ISA {

constexpr int TILE_CELLS = 64;
// `multiply_rows` keeps a block of results in registers: this many rows of this many vectors.
constexpr int BLOCK_ROWS = 6, BLOCK_VECTORS = REGISTERS / 8;
constexpr int BLOCK_COLUMNS = BLOCK_VECTORS * LANES;
constexpr int DEPTH_PER_STEP = 8;  // How much of a block's product one step of prefetching covers.

// The addresses of a tile's rows in the KV cache, for one head.
struct TileRows {
    const uint16_t * keys[TILE_CELLS];
    const uint16_t * values[TILE_CELLS];
};

// Read a byte of each cache line. On a Zen 4 a burst of prefetches fetches little, unlike loads.
inline void fetch_lines(const void * start, size_t bytes) {
    const volatile char * memory = static_cast<const char *>(start);
    for (size_t at = 0; at < bytes; at += CACHE_LINE) static_cast<void>(memory[at]);
}

// Bring in a tile that wasn't prefetched, in the memory's order, which is faster than head by head.
inline void fetch_tile(const TileRows & rows, int key_bytes, int value_bytes) {
    for (const uint16_t * row : rows.keys) fetch_lines(row, key_bytes);
    for (const uint16_t * row : rows.values) fetch_lines(row, value_bytes);
}

// Prefetches the next tile in order, and evenly over the steps of the work on this one. A burst
// would be dropped or stall the CPU, and then leave the memory idle.
class Prefetcher {
public:
    Prefetcher() = default;

    // The rows of a cell's heads are neighbours, so the sizes may span several heads.
    Prefetcher(const TileRows & rows, int key_bytes, int value_bytes, int steps)
        : rows_(&rows), steps_per_row_(std::max(1, steps / (2 * TILE_CELLS))),
          key_stride_(ceil_div(key_bytes, steps_per_row_)),
          value_stride_(ceil_div(value_bytes, steps_per_row_)), next_row_(0) {}

    INLINE void step() {
        if (steps_left_ == 0) {
            if (next_row_ == 2 * TILE_CELLS) return;
            const bool is_key = next_row_ < TILE_CELLS;
            const uint16_t * const * rows = is_key ? rows_->keys : rows_->values;
            address_ = reinterpret_cast<uintptr_t>(rows[next_row_++ % TILE_CELLS]);
            stride_ = is_key ? key_stride_ : value_stride_;
            steps_left_ = steps_per_row_;
        }
        for (int at = 0; at < stride_; at += CACHE_LINE) prefetch_from_memory(address_ + at);
        address_ += stride_;
        steps_left_--;
    }

private:
    const TileRows * rows_ = nullptr;
    int steps_per_row_ = 0, key_stride_ = 0, value_stride_ = 0;
    int next_row_ = 2 * TILE_CELLS, steps_left_ = 0, stride_ = 0;
    uintptr_t address_ = 0;
};

// How often the functions below step the prefetcher, for one head's tile and this many queries.
inline int steps_in_tile(int key_size, int value_stride, int queries) {
    const int copies = TILE_CELLS / 16 * key_size / 16 + TILE_CELLS / 2;
    const int products = TILE_CELLS * (key_size + value_stride) / BLOCK_COLUMNS / DEPTH_PER_STEP;
    return copies + products * ceil_div(queries, BLOCK_ROWS);
}

// Write the keys as [dimension][cell], so that a vector of scores needs no sum across its lanes.
inline void transpose_keys(const TileRows & rows, int size, uint16_t * out,
                           Prefetcher & prefetcher) {
    for (int cell = 0; cell < TILE_CELLS; cell += 16) {
        for (int dimension = 0; dimension < size; dimension += 8) {
            if (dimension % 16 == 0) prefetcher.step();
            transpose_shorts(rows.keys + cell, dimension, out + dimension * TILE_CELLS + cell,
                             TILE_CELLS);
        }
    }
}

// Write the values as [cell][dimension], with zeros up to `stride`.
inline void gather_values(const TileRows & rows, int size, int stride, uint16_t * out,
                          Prefetcher & prefetcher) {
    for (int cell = 0; cell < TILE_CELLS; cell++, out += stride) {
        if (cell % 2 == 0) prefetcher.step();
        const uint16_t * row = rows.values[cell];
        for (int i = 0; i < size; i += 16) std::memcpy(out + i, row + i, 16 * sizeof *row);
        for (int i = size; i < stride; i += LANES) store(out + i, Halves{});
    }
}

// A Q8_0 block is an F16 scale and 32 signed bytes. An F16 can't hold their product exactly, so a
// tile of a Q8_0 cache is made of floats.
constexpr int Q8_BLOCK = 32, Q8_BLOCK_SHORTS = 17;

inline void transpose_keys(const TileRows & rows, int size, float * out, Prefetcher & prefetcher) {
    for (int cell = 0; cell < TILE_CELLS; cell += 16) {
        for (int block = 0; block < size / Q8_BLOCK; block++) {
            const int start = block * Q8_BLOCK_SHORTS;
            uint16_t scales[16], pairs[Q8_BLOCK / 2][16];
            for (int i = 0; i < 16; i++) scales[i] = rows.keys[cell + i][start];
            for (int pair = 0; pair < Q8_BLOCK / 2; pair += 8) {
                prefetcher.step();
                transpose_shorts(rows.keys + cell, start + 1 + pair, pairs[pair], 16);
            }
            for (int i = 0; i < 16; i += LANES) {
                const Floats scale = to_floats(load<Halves>(scales + i));
                float * to = out + block * Q8_BLOCK * TILE_CELLS + cell + i;
                UNROLL for (int pair = 0; pair < Q8_BLOCK / 2; pair++, to += 2 * TILE_CELLS) {
                    const Ints both = load_shorts(pairs[pair] + i);
                    store(to, scale * to_floats(Ints(Words(both) << 24) >> 24));
                    store(to + TILE_CELLS, scale * to_floats(both >> 8));
                }
            }
        }
    }
}

INLINE void dequantise_q8_0(const uint16_t * block, int size, float * out) {
    for (int first = 0; first < size; first += Q8_BLOCK, block += Q8_BLOCK_SHORTS) {
        const Floats scale = to_floats(Halves{} + block[0]);
        UNROLL for (int i = 0; i < Q8_BLOCK; i += LANES) {
            store(out + first + i, scale * to_floats(load_bytes(block + 1 + i / 2)));
        }
    }
}

inline void gather_values(const TileRows & rows, int size, int stride, float * out,
                          Prefetcher & prefetcher) {
    for (int cell = 0; cell < TILE_CELLS; cell++, out += stride) {
        if (cell % 2 == 0) prefetcher.step();
        dequantise_q8_0(rows.values[cell], size, out);
        for (int i = size; i < stride; i += LANES) store(out + i, Floats{});
    }
}

INLINE Floats load_floats(const uint16_t * halves) { return to_floats(load<Halves>(halves)); }
INLINE Floats load_floats(const float * floats) { return load<Floats>(floats); }

// One of the two products: each row `c` becomes, or has added to it, its row `a` times `b`.
// `b` is the tile, as F16 values or floats.
template <class Element>
struct TileProduct {
    const Element * b;
    int depth, columns;
    bool accumulates;
};

template <int ROWS, int VECTORS = BLOCK_VECTORS, class Element>
INLINE void multiply_block(const TileProduct<Element> & product, const float * const * a,
                           float * const * c, Prefetcher & prefetcher) {
    const int depth = product.depth, columns = product.columns;
    // With few sums, each multiply-add would wait for the last, so such a block is made wider.
    if constexpr (ROWS * VECTORS <= 4) {
        if (columns % (2 * VECTORS * LANES) == 0) {
            return multiply_block<ROWS, 2 * VECTORS>(product, a, c, prefetcher);
        }
    }
    constexpr int STEP = DEPTH_PER_STEP * BLOCK_VECTORS / VECTORS;
    for (int column = 0; column < columns; column += VECTORS * LANES) {
        Floats sums[ROWS][VECTORS];
        const float * left[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) {
            left[r] = a[r];
            UNROLL for (int v = 0; v < VECTORS; v++) {
                sums[r][v] = product.accumulates ? load<Floats>(c[r] + column + v * LANES)
                                                 : Floats{};
            }
        }
        const Element * b = product.b + column;
        for (int first = 0; first < depth; first += STEP) {
            prefetcher.step();
#pragma GCC unroll 8
            for (int k = first; k < first + STEP; k++, b += columns) {
                Floats right[VECTORS];
                UNROLL for (int v = 0; v < VECTORS; v++) right[v] = load_floats(b + v * LANES);
                UNROLL for (int r = 0; r < ROWS; r++) {
                    const Floats factor = broadcast(left[r][k]);
                    UNROLL for (int v = 0; v < VECTORS; v++) {
                        sums[r][v] = fma(factor, right[v], sums[r][v]);
                    }
                }
            }
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            UNROLL for (int v = 0; v < VECTORS; v++) store(c[r] + column + v * LANES, sums[r][v]);
        }
    }
}

template <class Element>
void multiply_rows(const TileProduct<Element> & product, const float * const * a, float * const * c,
                   int rows, Prefetcher & shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;  // A copy can stay in registers.
    for (int blocks = ceil_div(rows, BLOCK_ROWS); blocks > 0; blocks--) {
        const int size = rows / blocks;
        switch (size) {
            case 1: multiply_block<1>(product, a, c, prefetcher); break;
            case 2: multiply_block<2>(product, a, c, prefetcher); break;
            case 3: multiply_block<3>(product, a, c, prefetcher); break;
            case 4: multiply_block<4>(product, a, c, prefetcher); break;
            case 5: multiply_block<5>(product, a, c, prefetcher); break;
            default: multiply_block<BLOCK_ROWS>(product, a, c, prefetcher);
        }
        a += size;
        c += size;
        rows -= size;
    }
    shared_prefetcher = prefetcher;
}

// The online softmax of one query. Its weighted sum of values follows it in memory.
struct alignas(CACHE_LINE) Softmax {
    Floats sum;  // The sum of e^(score - max), spread over the lanes.
    float max;   // This is minus infinity, and the rest is unset, until the query has seen a tile.
    float last_score;  // The score of the token's last cell, which the sums leave out.

    float * values() { return reinterpret_cast<float *>(this + 1); }
};

INLINE Floats tanh(Floats x) {
    const Floats e = exp(max(x, -x) * -2.f);
    const Floats magnitude = (1.f - e) / (1.f + e);
    return x < 0.f ? -magnitude : magnitude;
}

// Mask a query's scores for a tile, and bring its softmax to their maximum.
// A `softcap` of 0 means none.
INLINE void mask_scores(Softmax & state, float * scores, const uint16_t * mask, float softcap,
                        int value_size) {
    Floats largest = broadcast(state.max);
    UNROLL for (int i = 0; i < TILE_CELLS; i += LANES) {
        Floats score = load<Floats>(scores + i);
        if (softcap != 0) score = softcap * tanh(score);
        const Floats bias = to_floats(load<Halves>(mask + i));
        score = bias == -INFINITY ? bias : score + bias;
        store(scores + i, score);
        largest = max(largest, score);
    }
    const float new_max = max_lane(largest);
    if (new_max > state.max) {
        const Floats factor = exp(broadcast(state.max - new_max));
        state.max = new_max;
        state.sum *= factor;
        float * values = state.values();
        for (int i = 0; i < value_size; i += LANES) {
            store(values + i, load<Floats>(values + i) * factor);
        }
    }
}

INLINE void scores_to_weights(Softmax & state, float * scores) {
    const Floats largest = broadcast(state.max);
    Floats sum = state.sum;
    UNROLL for (int i = 0; i < TILE_CELLS; i += LANES) {
        const Floats weights = exp(load<Floats>(scores + i) - largest);
        sum += weights;
        store(scores + i, weights);
    }
    state.sum = sum;
}

}  // namespace simonlm::ISA

// The inner loops of a matrix product on F32, F16 or BF16 weights.
//
// These weights stay in ggml's layout, because graphs also read them through views. A result is a
// dot product along a row, summed in the same order whatever else is in the token's batch.
#pragma once

#include <algorithm>
#include <type_traits>

#include "panel.h"

namespace simonlm::ISA {

template <Type TYPE>
class FloatOperands {
    using Weight = std::conditional_t<TYPE == Type::F32, float, uint16_t>;

public:
    // The inputs are a pointer to each token's row, and for BF16 the rounded rows after those.
    static size_t input_bytes(int64_t tokens, int64_t columns) {
        return pointer_bytes(tokens) + (TYPE == Type::BF16 ? tokens * columns * sizeof(float) : 0);
    }

    // As in ggml, inputs are rounded for BF16 weights, and used as they are for the others.
    static void prepare(const Inputs & inputs, int64_t token, const float * row, int64_t column,
                        int count) {
        if constexpr (TYPE == Type::BF16) {
            char * rows = static_cast<char *>(inputs.data) + pointer_bytes(inputs.tokens);
            float * rounded = reinterpret_cast<float *>(rows) + token * inputs.columns;
            for (int64_t i = column; i < column + count; i += LANES) {
                store(rounded + i, round_to_bf16(load<Floats>(row + i)));
            }
            row = rounded;
        }
        if (column == 0) static_cast<const float **>(inputs.data)[token] = row;
    }

    static void multiply(const Inputs & inputs, const char * panel, int rows,
                         const int32_t * tokens, int count, Panel<Floats> * totals,
                         const Destination &) {
        const auto * weights = reinterpret_cast<const Weight *>(panel);
        for (int tiles = ceil_div(count, TILE_TOKENS); tiles > 0; tiles--) {
            const int size = count / tiles;
            multiply_tokens<TILE_TOKENS>(size, inputs, weights, rows, tokens, totals);
            tokens += size;
            totals += size;
            count -= size;
        }
    }

private:
    // A tile's sums, its inputs and one vector of weights fill the registers.
    static constexpr int TILE_ROWS = 4, TILE_TOKENS = REGISTERS == 32 ? 6 : 3;
    static constexpr int LINES_PER_STEP = TILE_ROWS * LANES * sizeof(Weight) / CACHE_LINE;
    // The CPU follows longer rows by itself, and prefetching them measured slower.
    static constexpr int MAX_PREFETCHED_COLUMNS = 1536;

    static size_t pointer_bytes(int64_t tokens) {
        return round_up(tokens * sizeof(float *), CACHE_LINE);
    }

    static INLINE Floats round_to_bf16(Floats values) {
        const Words bits = Words(values);
        const Floats rounded = Floats((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
        return values == values ? rounded : values;  // Rounding could turn a NaN into a number.
    }

    static INLINE Floats load_weights(const float * address) { return load<Floats>(address); }

    static INLINE Floats load_weights(const uint16_t * address) {
        if (TYPE == Type::F16) return to_floats(load<Halves>(address));
        return Floats(Words(load_shorts(address)) << 16);
    }

    // Multiply a panel by `count` tokens, which is at most TOKENS.
    template <int TOKENS>
    static void multiply_tokens(int count, const Inputs & all, const Weight * panel, int rows,
                                const int32_t * tokens, Panel<Floats> * totals) {
        if constexpr (TOKENS > 1) {
            if (count < TOKENS) {
                return multiply_tokens<TOKENS - 1>(count, all, panel, rows, tokens, totals);
            }
        }
        const int64_t columns = all.columns;
        const float * const * input_rows = static_cast<const float **>(all.data);
        const float * inputs[TOKENS];
        UNROLL for (int t = 0; t < TOKENS; t++) inputs[t] = input_rows[tokens[t]];
        for (int row = 0; row < rows; row += TILE_ROWS) {
            // A tile that passes the matrix's end repeats the last row.
            const Weight * weights[TILE_ROWS];
            UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                weights[r] = panel + std::min(row + r, rows - 1) * columns;
            }
            uintptr_t next_tile = reinterpret_cast<uintptr_t>(weights[TILE_ROWS - 1] + columns);
            Floats sums[TOKENS][TILE_ROWS] = {};
            for (int64_t i = 0; i < columns; i += LANES) {
                if (columns <= MAX_PREFETCHED_COLUMNS) {
                    UNROLL for (int line = 0; line < LINES_PER_STEP; line++) {
                        prefetch_to_l2(next_tile);
                        next_tile += CACHE_LINE;
                    }
                }
                Floats values[TOKENS];
                UNROLL for (int t = 0; t < TOKENS; t++) values[t] = load<Floats>(inputs[t] + i);
                UNROLL for (int r = 0; r < TILE_ROWS; r++) {
                    const Floats weight = load_weights(weights[r] + i);
                    UNROLL for (int t = 0; t < TOKENS; t++) {
                        sums[t][r] = fma(weight, values[t], sums[t][r]);
                    }
                }
            }
            UNROLL for (int t = 0; t < TOKENS; t++) {
                sum_lanes_of_four(sums[t], reinterpret_cast<float *>(totals[t]) + row);
            }
        }
    }
};

}  // namespace simonlm::ISA

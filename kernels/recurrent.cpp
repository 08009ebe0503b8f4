// The two operations of a hybrid's recurrent layers: GATED_DELTA_NET and SSM_CONV.
//
// In both, a token's result depends neither on how a sequence is cut into steps nor on the threads.
#include <algorithm>
#include <cmath>

#include "simd.h"
#include "work.h"

namespace simonlm::ISA {
namespace {

// The rows of a head's state are independent of each other. A work item takes a few through all
// the tokens, so that they stay in the L1 cache.
constexpr int MIN_ITEM_ROWS = 16, MAX_ITEM_ROWS = 32;
constexpr int BLOCK_ROWS = 4;

// One token's inputs to one head.
struct DeltaStep {
    const float * query, * key;
    float decay, beta;
};

float dot(const float * a, const float * b, int size) {
    Floats sums = {};
    for (int i = 0; i < size; i += LANES) {
        sums = fma(load<Floats>(a + i), load<Floats>(b + i), sums);
    }
    return sum_lanes(sums);
}

// The delta rule on some rows of a state, each of which has one value and one output:
//   delta  = beta * (value - decay * row . key)
//   row    = decay * row + delta * key
//   output = row . query / sqrt(size)
// The output is expanded in terms of the old row, so that one pass gives both dot products.
void update_rows(DeltaStep step, int rows, int size, const float * values, const float * state,
                 float * new_state, float * outputs) {
    float times_key[MAX_ITEM_ROWS], times_query[MAX_ITEM_ROWS], deltas[MAX_ITEM_ROWS];
    const float key_times_query = dot(step.key, step.query, size);
    for (int first = 0; first < rows; first += BLOCK_ROWS) {
        const float * block = state + first * size;
        Floats key_sums[BLOCK_ROWS] = {}, query_sums[BLOCK_ROWS] = {};
        for (int i = 0; i < size; i += LANES) {
            const Floats key = load<Floats>(step.key + i), query = load<Floats>(step.query + i);
            UNROLL for (int r = 0; r < BLOCK_ROWS; r++) {
                const Floats row = load<Floats>(block + r * size + i);
                key_sums[r] = fma(row, key, key_sums[r]);
                query_sums[r] = fma(row, query, query_sums[r]);
            }
        }
        sum_lanes_of_four(key_sums, times_key + first);
        sum_lanes_of_four(query_sums, times_query + first);
    }
    const Floats decay = broadcast(step.decay);
    const float scale = 1 / std::sqrt(float(size));
    for (int r = 0; r < rows; r += LANES) {
        const Floats predicted = decay * load<Floats>(times_key + r);
        const Floats delta = step.beta * (load<Floats>(values + r) - predicted);
        const Floats output = decay * load<Floats>(times_query + r) + delta * key_times_query;
        store(deltas + r, delta);
        store(outputs + r, output * scale);
    }
    for (int first = 0; first < rows; first += BLOCK_ROWS) {
        const float * block = state + first * size;
        float * new_block = new_state + first * size;
        for (int i = 0; i < size; i += LANES) {
            const Floats key = load<Floats>(step.key + i);
            Floats updated[BLOCK_ROWS];
            UNROLL for (int r = 0; r < BLOCK_ROWS; r++) {
                const Floats row = load<Floats>(block + r * size + i);
                updated[r] = fma(broadcast(deltas[first + r]), key, decay * row);
            }
            UNROLL for (int r = 0; r < BLOCK_ROWS; r++) store(new_block + r * size + i, updated[r]);
        }
    }
}

void prefetch_floats(const float * start, int count) {
    for (size_t at = 0; at < count * sizeof(float); at += CACHE_LINE) {
        prefetch_to_l1(reinterpret_cast<uintptr_t>(start) + at);
    }
}

// The node holds all the outputs, and then each snapshot of all the states. Snapshot n is the
// state of n tokens before the end.
void run_delta_item(Tensor * node, int64_t sequence, int64_t head, int first_row, int rows) {
    const Tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const Tensor * gates = node->src[3], * betas = node->src[4], * states = node->src[5];
    const int size = v->ne[0];
    const int64_t heads = v->ne[1], tokens = v->ne[2], sequences = v->ne[3];
    const int64_t q_head = head % q->ne[1], q_sequence = sequence * q->ne[3] / sequences;
    const int64_t k_head = head % k->ne[1], k_sequence = sequence * k->ne[3] / sequences;
    const int64_t last_snapshot = node->op_params[0] - 1;
    float * outputs = node->row<float>(0), * snapshots = outputs + v->rows() * size;

    const float * state = states->row<float>(first_row, head, sequence);
    for (int64_t token = 0; token < tokens; token++) {
        if (token + 1 < tokens) {  // A head's next inputs lie too far on for the CPU to foresee.
            prefetch_floats(q->row<float>(q_head, token + 1, q_sequence), size);
            prefetch_floats(k->row<float>(k_head, token + 1, k_sequence), size);
            prefetch_floats(v->row<float>(head, token + 1, sequence) + first_row, rows);
        }
        const DeltaStep step = {q->row<float>(q_head, token, q_sequence),
                                k->row<float>(k_head, token, k_sequence),
                                std::exp(*gates->row<float>(head, token, sequence)),
                                *betas->row<float>(head, token, sequence)};
        const float * values = v->row<float>(head, token, sequence) + first_row;
        float * output = outputs + ((sequence * tokens + token) * heads + head) * size + first_row;
        // Tokens older than the oldest snapshot update that snapshot's memory in place.
        const int64_t snapshot = std::min(tokens - 1 - token, last_snapshot);
        const int64_t matrix = (snapshot * sequences + sequence) * heads + head;
        float * new_state = snapshots + (matrix * size + first_row) * size;
        update_rows(step, rows, size, values, state, new_state, output);
        state = new_state;
    }
}

// A gate for each channel, as in Kimi Linear, is left to ggml.
bool implements_delta_net(const Tensor * node) {
    return node->src[2]->ne[0] % MIN_ITEM_ROWS == 0 && node->src[3]->ne[0] == 1;
}

void compute_delta_net(const ComputeParams & params, Tensor * node) {
    const Tensor * v = node->src[2];
    const int rows = v->ne[0] % MAX_ITEM_ROWS == 0 ? MAX_ITEM_ROWS : MIN_ITEM_ROWS;
    const int64_t heads = v->ne[1], items_per_head = v->ne[0] / rows;
    const auto [begin, end] = share_of(params, v->ne[3] * heads * items_per_head);
    for (int64_t item = begin; item < end; item++) {
        const int64_t matrix = item / items_per_head;
        run_delta_item(node, matrix / heads, matrix % heads, item % items_per_head * rows, rows);
    }
}

// A convolution's inputs have a row for each channel, and its outputs a row for each token. So a
// tile of the inputs is transposed, and then a vector holds neighbouring channels.
constexpr int TILE_CHANNELS = 32, TILE_TOKENS = 64, MAX_TAPS = 8;
using TileRow = float[TILE_CHANNELS];

void transpose_channels(const float * from, size_t stride, int columns, TileRow * to) {
    for (int channel = 0; channel < TILE_CHANNELS; channel += 4) {
        const float * rows = from + channel * stride;
        int column = 0;
        for (; column + 4 <= columns; column += 4) {
            transpose_words(reinterpret_cast<const char *>(rows + column), stride * sizeof(float),
                            reinterpret_cast<char *>(to[column] + channel), sizeof(TileRow));
        }
        for (; column < columns; column++) {
            for (int i = 0; i < 4; i++) to[column][channel + i] = rows[i * stride + column];
        }
    }
}

bool implements_convolution(const Tensor * node) {
    const Tensor * inputs = node->src[0], * weights = node->src[1];
    return inputs->type == Type::F32 && weights->type == Type::F32 &&
           weights->ne[0] <= MAX_TAPS && node->ne[0] % TILE_CHANNELS == 0;
}

void compute_convolution(const ComputeParams & params, Tensor * node) {
    const Tensor * inputs = node->src[0], * weights = node->src[1];
    const int taps = weights->ne[0];
    const int64_t tokens = node->ne[1], tiles = node->ne[0] / TILE_CHANNELS;
    const auto [begin, end] = share_of(params, node->ne[2] * tiles);
    for (int64_t item = begin; item < end; item++) {
        const int64_t sequence = item / tiles, channel = item % tiles * TILE_CHANNELS;
        TileRow factors[MAX_TAPS], tile[TILE_TOKENS + MAX_TAPS - 1];
        transpose_channels(weights->row<float>(channel), taps, taps, factors);
        for (int64_t first = 0; first < tokens; first += TILE_TOKENS) {
            const int count = std::min<int64_t>(TILE_TOKENS, tokens - first);
            transpose_channels(inputs->row<float>(channel, sequence) + first, inputs->ne[0],
                               count + taps - 1, tile);
            for (int token = 0; token < count; token++) {
                float * output = node->row<float>(first + token, sequence) + channel;
                UNROLL for (int i = 0; i < TILE_CHANNELS; i += LANES) {
                    Floats sum = {};
                    for (int tap = 0; tap < taps; tap++) {
                        const Floats input = load<Floats>(tile[token + tap] + i);
                        sum = fma(input, load<Floats>(factors[tap] + i), sum);
                    }
                    store(output + i, sum);
                }
            }
        }
    }
}

}  // namespace

const Kernel delta_net = {implements_delta_net, no_work_buffer, compute_delta_net};
const Kernel convolution = {implements_convolution, no_work_buffer, compute_convolution};

}  // namespace simonlm::ISA

// FLASH_ATTN_EXT on an F16 or Q8_0 KV cache.
#include <algorithm>
#include <limits>

#include "attention_items.h"
#include "inputs.h"
#include "work.h"

namespace simonlm::ISA {
namespace {

int row_bytes(const Tensor * cache) {
    const int size = cache->ne[0];
    return 2 * (cache->type == Type::F16 ? size : size / Q8_BLOCK * Q8_BLOCK_SHORTS);
}

// ggml multiplies Q8_0 keys by queries that it has quantised too.
void round_to_q8_0(const float * values, int count, float * out) {
    for (int first = 0; first < count; first += Q8_BLOCK) {
        int8_t quants[Q8_BLOCK];
        const float scale = quantise_block<Q8_BLOCK>(values + first, quants);
        for (int i = 0; i < Q8_BLOCK; i += LANES) {
            store(out + first + i, scale * to_floats(load_bytes(quants + i)));
        }
    }
}

void scale_cached_row(const Tensor * cache, const uint16_t * row, float factor, float * out) {
    const int size = cache->ne[0];
    if (cache->type == Type::F16) {
        for (int i = 0; i < size; i += LANES) store(out + i, load_floats(row + i) * factor);
        return;
    }
    dequantise_q8_0(row, size, out);
    for (int i = 0; i < size; i += LANES) store(out + i, load<Floats>(out + i) * factor);
}

// A token of an item that sees some of the current tile.
struct ActiveToken {
    int index;
    int last;  // Its last cell, counted from the tile's first.
    uint16_t last_bias;  // The mask's value there, if that is in this tile.
};

// One thread's scratch memory, and the work that it does there. A query is a token and a head.
class Worker {
public:
    Worker(const Problem & problem, const int32_t * last_cells, WorkBuffer & buffer)
        : p(problem), last_cells(last_cells) {
        const int64_t count = p.block_tokens * p.group;
        queries = buffer.take<float>(p.item_queries() * p.key_size);
        begun = buffer.take<bool>(p.block_tokens);
        tile = buffer.take<float>(TILE_CELLS * std::max(p.key_size, p.value_stride));
        scores = buffer.take<float>(count * TILE_CELLS);
        masks = buffer.take<uint16_t>(p.block_tokens * TILE_CELLS);
        active = buffer.take<ActiveToken>(p.block_tokens);
        query_rows = buffer.take<const float *>(count);
        score_rows = buffer.take<float *>(count);
        value_rows = buffer.take<float *>(count);
        softmaxes = buffer.take<Softmax *>(count);
    }

    // Leave the softmax of each of an item's queries in `states`.
    void attend(int64_t index, char * states) {
        const Item item = p.item(index);
        std::fill_n(begun, item.tokens, false);
        for (int query = 0; query < item.tokens * p.token_queries(); query++) {
            state(states, query).max = -INFINITY;
        }
        for (int64_t at = item.first_tile; at < item.end_tile; at++) {
            const int64_t cell = p.first_cell(at);
            // Only tokens that see some of the tile take part, so other sequences cost little.
            int tokens = 0;
            for (int token = 0; token < item.tokens; token++) {
                uint16_t * mask = masks + tokens * TILE_CELLS;
                if (!p.read_mask(item, token, cell, mask)) continue;
                if (!begun[token]) begin_token(item, token, states);
                const int last = last_cell(item, item.first_token + token) - cell;
                const uint16_t bias = last < TILE_CELLS ? std::exchange(mask[last], HIDDEN) : 0;
                active[tokens++] = {token, last, bias};
            }
            if (tokens == 0) continue;
            TileRows rows, next_rows;
            p.find_rows(item, cell, rows);
            const int key_bytes = p.item_heads * row_bytes(p.k);
            const int value_bytes = p.item_heads * row_bytes(p.v);
            if (rows.keys[0] != prefetched) fetch_tile(rows, key_bytes, value_bytes);
            Prefetcher prefetcher;
            if (find_next_tile(index, item, at, active[tokens - 1].index, next_rows)) {
                const int steps = steps_in_tile(p.key_size, p.value_stride, tokens * p.group);
                prefetcher = {next_rows, key_bytes, value_bytes, p.item_heads * steps};
                prefetched = next_rows.keys[0];
            }
            for (int head = 0; head < p.item_heads; head++) {
                if (head > 0) p.move_to_next_head(rows);
                attend_tile(rows, head, tokens, states, prefetcher);
            }
        }
    }

    // Write the result of an item's query, merging its spans' states, `stride` bytes apart.
    void finish(const Item & item, int query, char * states, size_t stride) const {
        const int64_t token = this->token(item, query), head = this->head(item, query);
        float * out = p.node->row<float>(head, token, item.slice);
        const int64_t last = last_cell(item, token);
        if (last < 0) {
            std::fill_n(out, p.value_size, 0.f);
            return;
        }
        // A sink is one more score, which has no value.
        const float sink = p.sinks ? p.sinks->row<float>(0)[head] : -INFINITY;
        float largest = sink, last_score = -INFINITY;
        for (int span = 0; span < p.spans; span++) {
            const Softmax & part = state(states + span * stride, query);
            if (part.max == -INFINITY) continue;
            last_score = std::max(last_score, part.last_score);
            largest = std::max({largest, part.max, last_score});
        }
        const Floats lone_weights = exp(Floats{last_score - largest, sink - largest});
        const uint16_t * values = p.value_row(item.slice, last, head / p.group);
        scale_cached_row(p.v, values, lone_weights[0], out);
        Floats sums = {lone_weights[0], lone_weights[1]};
        for (int span = 0; span < p.spans; span++) {
            Softmax & part = state(states + span * stride, query);
            if (part.max == -INFINITY) continue;
            const Floats factor = exp(broadcast(part.max - largest));
            sums = fma(part.sum, factor, sums);
            for (int i = 0; i < p.value_size; i += LANES) {
                const Floats value = load<Floats>(part.values() + i);
                store(out + i, fma(value, factor, load<Floats>(out + i)));
            }
        }
        const float inverse = 1 / sum_lanes(sums);
        for (int i = 0; i < p.value_size; i += LANES) {
            store(out + i, load<Floats>(out + i) * inverse);
        }
    }

private:
    int64_t token(const Item & item, int query) const {
        return item.first_token + query / p.token_queries();
    }

    int64_t head(const Item & item, int query) const {
        return item.first_kv_head * p.group + query % p.token_queries();
    }

    int64_t last_cell(const Item & item, int64_t token) const {
        return last_cells[item.slice * p.q->ne[1] + token];
    }

    Softmax & state(char * states, int query) const {
        return *reinterpret_cast<Softmax *>(states + query * p.state_bytes());
    }

    // Scale a token's queries and clear their states. Most sequences of a batch skip most spans.
    void begin_token(const Item & item, int index, char * states) {
        begun[index] = true;
        const int first = index * p.token_queries();
        for (int query = first; query < first + p.token_queries(); query++) {
            const float * row = p.q->row<float>(token(item, query), head(item, query), item.slice);
            float * scaled = queries + query * p.key_size;
            if (p.k->type == Type::Q8_0) {
                round_to_q8_0(row, p.key_size, scaled);
                row = scaled;
            }
            for (int i = 0; i < p.key_size; i += LANES) {
                store(scaled + i, load<Floats>(row + i) * p.scale);
            }
            Softmax & softmax = state(states, query);
            std::memset(&softmax, 0, p.state_bytes());
            softmax.max = std::numeric_limits<float>::lowest();
            softmax.last_score = -INFINITY;
        }
    }

    // Find the tile that this thread is likely to need next, here or in the following item.
    bool find_next_tile(int64_t index, Item item, int64_t at, int token, TileRows & out) const {
        if (at + 1 < item.end_tile && p.is_visible(item, token, p.first_cell(at + 1))) {
            p.find_rows(item, p.first_cell(at + 1), out);
            return true;
        }
        if (index + 1 == p.items()) return false;
        item = p.item(index + 1);
        if (!p.is_visible(item, token, p.first_cell(item.first_tile))) return false;
        p.find_rows(item, p.first_cell(item.first_tile), out);
        return true;
    }

    void attend_tile(const TileRows & rows, int kv_head, int tokens, char * states,
                     Prefetcher & prefetcher) {
        int count = 0;
        for (int token = 0; token < tokens; token++) {
            for (int i = 0; i < p.group; i++, count++) {
                const int query = active[token].index * p.token_queries() + kv_head * p.group + i;
                query_rows[count] = queries + query * p.key_size;
                score_rows[count] = scores + count * TILE_CELLS;
                softmaxes[count] = &state(states, query);
                value_rows[count] = softmaxes[count]->values();
            }
        }
        if (p.k->type == Type::F16) score_keys<uint16_t>(rows, count, prefetcher);
        else score_keys<float>(rows, count, prefetcher);
        // In two passes, the CPU can overlap one query's long chain of operations with the next's.
        for (int token = 0, row = 0; token < tokens; token++) {
            for (int i = 0; i < p.group; i++, row++) {
                if (active[token].last < TILE_CELLS) keep_last_score(active[token], row);
                mask_scores(*softmaxes[row], score_rows[row], masks + token * TILE_CELLS, p.softcap,
                            p.value_size);
            }
        }
        for (int row = 0; row < count; row++) scores_to_weights(*softmaxes[row], score_rows[row]);
        if (p.v->type == Type::F16) add_values<uint16_t>(rows, count, prefetcher);
        else add_values<float>(rows, count, prefetcher);
    }

    void keep_last_score(const ActiveToken & token, int row) {
        Floats score = broadcast(score_rows[row][token.last]);
        if (p.softcap != 0) score = p.softcap * tanh(score);
        softmaxes[row]->last_score = (score + to_floats(Halves{} + token.last_bias))[0];
    }

    template <class Element>
    void score_keys(const TileRows & rows, int count, Prefetcher & prefetcher) {
        Element * keys = static_cast<Element *>(tile);
        transpose_keys(rows, p.key_size, keys, prefetcher);
        multiply_rows<Element>({keys, p.key_size, TILE_CELLS, false}, query_rows, score_rows, count,
                               prefetcher);
    }

    template <class Element>
    void add_values(const TileRows & rows, int count, Prefetcher & prefetcher) {
        Element * values = static_cast<Element *>(tile);
        gather_values(rows, p.value_size, p.value_stride, values, prefetcher);
        multiply_rows<Element>({values, TILE_CELLS, p.value_stride, true}, score_rows, value_rows,
                               count, prefetcher);
    }

    const Problem & p;
    const int32_t * last_cells;
    float * queries, * scores;
    void * tile;  // The keys, and then the values.
    uint16_t * masks;  // A tile's mask for each of the `active` tokens.
    ActiveToken * active;
    bool * begun;
    const uint16_t * prefetched = nullptr;  // The first key of the tile that was prefetched last.
    Softmax ** softmaxes;
    const float ** query_rows;
    float ** score_rows, ** value_rows;
};

// The arrays in ggml's work buffer. With spans, each item keeps its states until they are merged.
// Without them, each thread reuses one item's worth.
struct Workspace {
    Workspace(const Problem & problem, int threads, WorkBuffer & buffer)
        : queue(buffer, threads),
          item_bytes(problem.item_queries() * problem.state_bytes()) {
        last_cells = buffer.take<int32_t>(problem.q->ne[3] * problem.q->ne[1]);
        const int64_t kept = problem.spans > 1 ? problem.items() : 0;
        states = buffer.take<char>(item_bytes * std::max<int64_t>(kept, threads));
        WorkBuffer measure(nullptr);
        Worker(problem, last_cells, measure);
        worker_bytes = measure.size();
        workers = buffer.take<char>(threads * worker_bytes);
    }

    WorkQueue queue;
    size_t item_bytes, worker_bytes;
    int32_t * last_cells;  // For each slice and token, its last visible cell, or -1.
    char * states, * workers;
};

bool implements(const Tensor * node) {
    const Tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const bool uses_alibi = load<float>(node->op_params + 1) != 0;
    const bool mask_per_head = node->src[3] && node->src[3]->ne[2] != 1;
    const auto readable = [](const Tensor * cache) {
        return (cache->type == Type::F16 || cache->type == Type::Q8_0) && cache->ne[0] % 16 == 0;
    };
    // A step with no outputs has no queries in the layers that only outputs need, as in Gemma 4.
    if (q->rows() == 0 || k->rows() == 0) return false;
    return q->type == Type::F32 && readable(k) && readable(v) && k->ne[2] == v->ne[2] &&
           !uses_alibi && !mask_per_head;
}

// Each thread lists the visible tiles for itself, on cache lines of its own.
int32_t * take_tile_list(WorkBuffer & buffer, const Problem & problem, int thread, int threads) {
    const int64_t stride = round_up(problem.tiles, CACHE_LINE / sizeof(int32_t));
    return buffer.take<int32_t>(threads * stride) + thread * stride;
}

size_t work_size(const Tensor * node, int threads) {
    Problem problem(node);
    // OpenMP may start fewer threads than planned, which makes items larger. A count of 0 gives the
    // largest.
    problem.divide(0);
    problem.spans = problem.max_spans();  // The visible tiles may make more spans than all do.
    WorkBuffer buffer(nullptr);
    take_tile_list(buffer, problem, 0, threads);
    Workspace(problem, threads, buffer);
    return buffer.size();
}

void compute(const ComputeParams & params, Tensor * node) {
    Problem problem(node);
    WorkBuffer buffer(params.wdata);
    problem.keep_visible_tiles(take_tile_list(buffer, problem, params.ith, params.nth));
    problem.divide(params.nth);
    Workspace space(problem, params.nth, buffer);
    WorkBuffer scratch(space.workers + params.ith * space.worker_bytes);
    Worker worker(problem, space.last_cells, scratch);
    const int64_t tokens = problem.q->ne[1];
    const auto [first_token, end_token] = share_of(params, problem.q->ne[3] * tokens);
    for (int64_t i = first_token; i < end_token; i++) {
        space.last_cells[i] = problem.find_last_cell(i / tokens, i % tokens);
    }
    space.queue.fill(params, problem.items());
    ggml.barrier(params.threadpool);

    if (problem.spans == 1) {
        char * states = space.states + params.ith * space.item_bytes;
        space.queue.drain(params.ith, [&](int64_t index) {
            worker.attend(index, states);
            const Item item = problem.item(index);
            for (int query = 0; query < item.tokens * problem.token_queries(); query++) {
                worker.finish(item, query, states, 0);
            }
        });
        return;
    }
    space.queue.drain(params.ith, [&](int64_t index) {
        worker.attend(index, space.states + index * space.item_bytes);
    });
    ggml.barrier(params.threadpool);
    // The threads share the queries of all the items of a first span.
    const int64_t per_span = problem.items_per_span(), queries = problem.item_queries();
    const auto [begin, end] = share_of(params, problem.items() / problem.spans * queries);
    for (int64_t i = begin / queries; i * queries < end; i++) {
        const int64_t index = i / per_span * problem.spans * per_span + i % per_span;
        const Item item = problem.item(index);
        const int64_t last = std::min(end - i * queries, item.tokens * problem.token_queries());
        for (int query = std::max<int64_t>(0, begin - i * queries); query < last; query++) {
            worker.finish(item, query, space.states + index * space.item_bytes,
                          per_span * space.item_bytes);
        }
    }
}

}  // namespace

const Kernel attention = {implements, work_size, compute};

}  // namespace simonlm::ISA

// Dividing a FLASH_ATTN_EXT node into work items, and finding an item's masks and cells.
//
// A work item is a block of tokens and some KV heads, each with all its query heads. A prompt's
// items have one KV head. Decoding waits for memory, where a cell's heads are neighbours, so its
// items take as many heads as they can. Where that makes few items, the tiles are split into spans
// too, whose results are merged at the end. The spans' bounds never depend on the number of
// threads, so neither does the result.
//
// A token's last visible cell, which is usually its own, is left out of its tile's sums and added
// in the merge. Where that cell lies then doesn't affect the rounding, so a leaf of a draft's token
// tree gets exactly the result of a plain step.
#pragma once

#include <algorithm>

#include "attention_tile.h"

namespace simonlm::ISA {

// A block's queries and states stay in the L2 cache, which is larger on a CPU with AVX-512.
constexpr int MAX_BLOCK_QUERIES = LANES == 16 ? 256 : 128;
constexpr int MAX_DECODE_TOKENS = 32;
constexpr int ENOUGH_ITEMS = 64, ENOUGH_DECODE_SPANS = 16, ITEMS_PER_THREAD = 4;
// Splitting a span of this many tiles would cost more in merging than it saves.
constexpr int SHORT_SPAN_TILES = 4;
constexpr uint16_t HIDDEN = 0xfc00;  // Minus infinity, as an F16.

struct Item {
    int64_t slice, first_token, tokens, first_kv_head;
    int64_t first_tile, end_tile;  // These are indexes for `Problem::first_cell`.
};

// A node's tensors and sizes, and how its work is divided.
struct Problem {
    explicit Problem(const Tensor * node)
        : node(node), q(node->src[0]), k(node->src[1]), v(node->src[2]), mask(node->src[3]),
          sinks(node->src[4]), cell_lists(node->src[5]), key_size(k->ne[0]), value_size(v->ne[0]),
          value_stride(round_up(value_size, BLOCK_COLUMNS)), kv_heads(k->ne[2]),
          group(q->ne[2] / kv_heads), cells(cell_lists ? cell_lists->ne[0] : k->ne[1]) {
        softcap = load<float>(node->op_params + 2);
        scale = load<float>(node->op_params) / (softcap != 0 ? softcap : 1);
        blocks = ceil_div(q->ne[1], std::max(1, MAX_BLOCK_QUERIES / group));
        block_tokens = ceil_div(q->ne[1], blocks);
        blocks = ceil_div(q->ne[1], block_tokens);
        tiles = ceil_div(cells, TILE_CELLS);
    }

    bool is_decoding() const {
        const bool heads_are_neighbours = k->nb[2] < k->nb[1];
        return q->ne[1] <= MAX_DECODE_TOKENS && heads_are_neighbours;
    }

    // Leave out the tiles that only other sequences see, so that spans hold equal work. `list` has
    // room for all the tiles.
    void keep_visible_tiles(int32_t * list) {
        if (!is_decoding() || q->ne[3] > 1) return;
        Item all_tokens = {};
        all_tokens.tokens = q->ne[1];
        int64_t count = 0;
        for (int64_t cell = 0; cell < cells; cell += TILE_CELLS) {
            if (is_visible(all_tokens, 0, cell)) list[count++] = cell / TILE_CELLS;
        }
        tiles = count;
        visible_tiles = list;
    }

    // No division of these tiles, or of fewer, has more spans than this.
    int64_t max_spans() const {
        const int64_t all_blocks = q->ne[3] * blocks;
        int64_t wanted = ceil_div(ENOUGH_ITEMS, all_blocks * kv_heads);
        if (is_decoding()) wanted = std::max(wanted, ceil_div(ENOUGH_DECODE_SPANS, all_blocks));
        return std::clamp<int64_t>(ceil_div(tiles, SHORT_SPAN_TILES), 1, wanted);
    }

    void divide(int threads) {
        // A draft may reach into one more tile, which should not move the other tiles' spans.
        span_tiles = SHORT_SPAN_TILES;
        while (span_tiles * max_spans() < tiles) span_tiles *= 2;
        spans = std::max<int64_t>(1, ceil_div(tiles, span_tiles));
        item_heads = is_decoding() ? kv_heads : 1;
        const int wanted_items = (spans > 1 ? ITEMS_PER_THREAD : 1) * threads;
        while (item_heads > 1 && (kv_heads % item_heads != 0 || items() < wanted_items)) {
            item_heads--;
        }
    }

    int64_t first_cell(int64_t tile) const {
        return TILE_CELLS * (visible_tiles ? visible_tiles[tile] : tile);
    }

    int64_t items_per_span() const { return kv_heads / item_heads; }
    int64_t items() const { return q->ne[3] * blocks * spans * items_per_span(); }
    int token_queries() const { return item_heads * group; }
    int64_t item_queries() const { return block_tokens * token_queries(); }
    size_t state_bytes() const { return sizeof(Softmax) + value_stride * sizeof(float); }

    // Neighbouring items are the heads of one span, which are neighbours in memory.
    Item item(int64_t index) const {
        const int64_t span = index / items_per_span() % spans;
        const int64_t block = index / items_per_span() / spans;
        const int64_t first_token = block % blocks * block_tokens;
        return {block / blocks, first_token, std::min(block_tokens, q->ne[1] - first_token),
                index % items_per_span() * item_heads, span * span_tiles,
                std::min(tiles, (span + 1) * span_tiles)};
    }

    // Return -1 if the token sees no cell.
    int64_t find_last_cell(int64_t slice, int64_t token) const {
        const Item item = {slice, token, 1, 0, 0, 0};
        uint16_t tile_mask[TILE_CELLS];
        for (int64_t at = tiles - 1; at >= 0; at--) {
            if (!read_mask(item, 0, first_cell(at), tile_mask)) continue;
            int last = TILE_CELLS - 1;
            while (tile_mask[last] == HIDDEN) last--;
            return first_cell(at) + last;
        }
        return -1;
    }

    // Copy a token's mask for the tile at `cell`, and return whether it leaves any cell visible.
    bool read_mask(const Item & item, int64_t token, int64_t cell, uint16_t * out) const {
        const int count = std::min<int64_t>(TILE_CELLS, cells - cell);
        const uint16_t * row = nullptr;
        if (mask) row = mask->row<uint16_t>(item.first_token + token, 0, item.slice % mask->ne[3]);
        if (row && count == TILE_CELLS) {
            std::memcpy(out, row + cell, TILE_CELLS * sizeof *out);
        } else {
            for (int i = 0; i < TILE_CELLS; i++) {
                if (i >= count) out[i] = HIDDEN;
                else out[i] = row ? row[cell + i] : 0;
            }
        }
        uint16_t differences = 0;
        for (int i = 0; i < TILE_CELLS; i++) differences |= out[i] ^ HIDDEN;
        return differences != 0;
    }

    // Whether `token` or a later one sees the tile, which may belong to a later token's sequence.
    bool is_visible(const Item & item, int token, int64_t cell) const {
        uint16_t mask[TILE_CELLS];
        for (int each = std::min<int>(token, item.tokens - 1); each < item.tokens; each++) {
            if (read_mask(item, each, cell, mask)) return true;
        }
        return false;
    }

    // Cells past the end, and a list's negative entries, point at row 0. The mask hides them.
    void find_rows(const Item & item, int64_t cell, TileRows & out) const {
        const int64_t stream = cell_lists ? 0 : item.slice;
        const char * keys = k->row<char>(0, item.first_kv_head, stream);
        const char * values = v->row<char>(0, item.first_kv_head, stream);
        const int count = std::min<int64_t>(TILE_CELLS, cells - cell);
        int32_t rows[TILE_CELLS];
        if (cell_lists) {
            std::fill_n(rows, TILE_CELLS, 0);
            std::copy_n(cell_lists->row<int32_t>(item.slice) + cell, count, rows);
        } else {
            for (int i = 0; i < TILE_CELLS; i++) rows[i] = i < count ? int32_t(cell) + i : 0;
        }
        const size_t key_bytes = k->nb[1], value_bytes = v->nb[1];
        for (int i = 0; i < TILE_CELLS; i++) {
            const size_t row = std::max(rows[i], 0);
            out.keys[i] = reinterpret_cast<const uint16_t *>(keys + row * key_bytes);
            out.values[i] = reinterpret_cast<const uint16_t *>(values + row * value_bytes);
        }
    }

    const uint16_t * value_row(int64_t slice, int64_t cell, int64_t kv_head) const {
        if (!cell_lists) return v->row<uint16_t>(cell, kv_head, slice);
        return v->row<uint16_t>(std::max(0, cell_lists->row<int32_t>(slice)[cell]), kv_head);
    }

    void move_to_next_head(TileRows & rows) const {
        const size_t key_shorts = k->nb[2] / 2, value_shorts = v->nb[2] / 2;
        for (const uint16_t *& row : rows.keys) row += key_shorts;
        for (const uint16_t *& row : rows.values) row += value_shorts;
    }

    const Tensor * node, * q, * k, * v, * mask, * sinks;
    const Tensor * cell_lists;  // If present, each slice attends to its own list of cells.
    int key_size, value_size, value_stride, kv_heads;
    int group;  // The number of query heads that share a KV head.
    int item_heads = 1;  // The number of KV heads in an item.
    int64_t cells, tiles, blocks, block_tokens, spans = 1, span_tiles = 0;
    const int32_t * visible_tiles = nullptr;
    float scale, softcap;
};

}  // namespace simonlm::ISA

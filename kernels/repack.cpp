#include "repack.h"

#include <algorithm>
#include <cstring>
#include <system_error>
#include <thread>

#include "formats.h"
#include "kernels.h"

namespace simonlm {
namespace {

// This file is compiled once, for AVX2, and is given the panel size of the kernels in use.
using namespace ISA;

constexpr size_t MIN_BYTES_PER_THREAD = 256 * 1024;

const BlockLayout * find_layout(Type type) {
    for (const BlockLayout & layout : Formats::LAYOUTS) {
        if (layout.type == type) return &layout;
    }
    return nullptr;
}

// Transpose each word's bits, as a matrix of ROWS rows and 32 / ROWS columns.
template <int ROWS, class Word>
Word transpose_bits(Word word) {
    constexpr int COLUMNS = 32 / ROWS;
    Word result = {};
    UNROLL for (int row = 0; row < ROWS; row++) {
        UNROLL for (int column = 0; column < COLUMNS; column++) {
            result |= (word >> (row * COLUMNS + column) & 1) << (column * ROWS + row);
        }
    }
    return result;
}

constexpr int Q6_K_QUANT_WORDS = 48;

// Where ggml's Q6_K block has word i of group g: its low 4 bits, and its high 2.
struct Q6Place {
    constexpr Q6Place(int g, int i)
        : low_word(g / 8 * 16 + g % 4 * 4 + i), low_shift(g / 4 % 2 * 4),
          high_word(32 + g / 8 * 8 + g % 2 * 4 + i), high_shift(g / 2 % 4 * 2) {}

    int low_word, low_shift, high_word, high_shift;
};

// Turn the transposed quants of LANES rows into `Q6_K::groups`. Words are `stride` bytes apart.
void regroup_q6_k(char * words, size_t stride) {
    Words old[Q6_K_QUANT_WORDS];
    for (int word = 0; word < Q6_K_QUANT_WORDS; word++) {
        old[word] = load<Words>(words + word * stride);
    }
    UNROLL for (int g = 0; g < 16; g++) {
        Words quants[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const Q6Place at(g, i);
            quants[i] = (old[at.low_word] >> at.low_shift & each_byte(15)) |
                        (old[at.high_word] >> at.high_shift & each_byte(3)) << 4;
        }
        UNROLL for (int i = 0; i < 3; i++) {
            const Words two_bits = (quants[3] >> (2 * i)) & each_byte(3);
            store(words + (3 * g + i) * stride, quants[i] | (two_bits << 6));
        }
    }
}

void restore_q6_k(char * words) {
    uint32_t groups[16][3], old[Q6_K_QUANT_WORDS] = {};
    std::memcpy(groups, words, sizeof groups);
    UNROLL for (int g = 0; g < 16; g++) {
        const auto [a, b, c] = groups[g];
        const uint32_t quants[4] = {a, b, c, Q6_K::last_quants(a, b, c)};
        UNROLL for (int i = 0; i < 4; i++) {
            const Q6Place at(g, i);
            old[at.low_word] |= (quants[i] & each_byte(15)) << at.low_shift;
            old[at.high_word] |= (quants[i] >> 4 & each_byte(3)) << at.high_shift;
        }
    }
    std::memcpy(words, old, sizeof old);
}

// Move the bits of LANES rows' transposed words to where formats.h expects them.
void regroup(Type type, char * words, size_t stride) {
    if (type == Type::Q5_0) store(words, transpose_bits<8>(load<Words>(words)));
    if (type == Type::Q6_K) regroup_q6_k(words, stride);
}

// Undo `regroup` for the words of one row's block.
void restore(Type type, char * words) {
    if (type == Type::Q5_0) store(words, transpose_bits<4>(load<uint32_t>(words)));
    if (type == Type::Q6_K) restore_q6_k(words);
}

void repack_panel(BlockLayout layout, const char * from, size_t row_bytes, int panel_rows,
                  char * to) {
    const size_t word_stride = 4 * panel_rows;
    for (const char * block = from; block < from + row_bytes; block += layout.bytes()) {
        for (int row = 0; row < panel_rows; row += 4) {
            const char * words = block + row * row_bytes + layout.bytes_before;
            for (int word = 0; word < layout.words; word += 4) {
                const int first = std::min(word, layout.words - 4);  // The last four may overlap.
                transpose_words(words + 4 * first, row_bytes, to + first * word_stride + 4 * row,
                                word_stride);
            }
        }
        for (int row = 0; row < panel_rows; row += LANES) {
            regroup(layout.type, to + 4 * row, word_stride);
        }
        to += layout.words * word_stride;
        for (int byte = 0; byte < layout.scale_bytes(); byte++) {
            const char * scales = block + layout.scale_offset() + byte;
            for (int row = 0; row < panel_rows; row++) {
                to[row * layout.scale_bytes() + byte] = scales[row * row_bytes];
            }
        }
        to += panel_rows * layout.scale_bytes();
    }
}

// Call visit(item) for each item, on as many of the threads as the items' bytes are worth.
template <class Visit>
void in_parallel(int64_t items, size_t item_bytes, int threads, Visit visit) {
    threads = std::clamp<size_t>(items * item_bytes / MIN_BYTES_PER_THREAD, 1, threads);
    const auto visit_share = [&](int thread) {
        const int64_t end = items * (thread + 1) / threads;
        for (int64_t item = items * thread / threads; item < end; item++) visit(item);
    };
    std::vector<std::thread> others;
    for (int thread = 1; thread < threads; thread++) {
        try {
            others.emplace_back(visit_share, thread);
        } catch (const std::system_error &) {  // A container may limit its number of threads.
            visit_share(thread);
        }
    }
    visit_share(0);
    for (std::thread & thread : others) thread.join();
}

}  // namespace

bool can_repack(Type type) { return find_layout(type) != nullptr; }

size_t repacked_size(const Tensor * weights, int panel_rows) {
    return round_up(weights->rows(), panel_rows) * weights->nb[1];
}

void repack(Tensor * weights, const void * source, int panel_rows, int threads) {
    const BlockLayout & layout = *find_layout(weights->type);
    const size_t row_bytes = weights->nb[1], panel_bytes = panel_rows * row_bytes;
    const int64_t whole_panels = weights->rows() / panel_rows;
    const char * from = static_cast<const char *>(source);
    char * to = static_cast<char *>(weights->data);

    in_parallel(whole_panels, panel_bytes, threads, [&](int64_t panel) {
        const size_t offset = panel * panel_bytes;
        repack_panel(layout, from + offset, row_bytes, panel_rows, to + offset);
    });
    if (const int64_t last_rows = weights->rows() % panel_rows) {
        const size_t offset = whole_panels * panel_bytes;
        std::vector<char> padded(panel_bytes);
        std::memcpy(padded.data(), from + offset, last_rows * row_bytes);
        repack_panel(layout, padded.data(), row_bytes, panel_rows, to + offset);
    }
}

std::vector<char> requantise(Tensor * weights, const void * source, Type type, int threads) {
    const TypeTraits & old_type = *ggml.type_traits(weights->type);
    const TypeTraits & new_type = *ggml.type_traits(type);
    const int64_t columns = weights->ne[0];
    const size_t old_row_bytes = weights->nb[1];
    weights->type = type;
    weights->nb[0] = new_type.type_size;
    weights->nb[1] = columns / new_type.blck_size * new_type.type_size;
    for (int i = 2; i < 4; i++) weights->nb[i] = weights->nb[i - 1] * weights->ne[i - 1];

    std::vector<char> result(weights->rows() * weights->nb[1]);
    in_parallel(weights->rows(), old_row_bytes, threads, [&](int64_t row) {
        std::vector<float> values(columns);
        const char * from = static_cast<const char *>(source) + row * old_row_bytes;
        old_type.to_float(from, values.data(), columns);
        new_type.from_float_ref(values.data(), &result[row * weights->nb[1]], columns);
    });
    return result;
}

void unrepack(const Tensor * weights, size_t offset, size_t size, int panel_rows, void * out) {
    const BlockLayout & layout = *find_layout(weights->type);
    char * block = static_cast<char *>(out);
    for (size_t at = offset; at < offset + size; at += layout.bytes(), block += layout.bytes()) {
        const int64_t row = at / weights->nb[1], lane = row % panel_rows;
        const char * from = weights->row<char>(row - lane) + at % weights->nb[1] * panel_rows;
        for (int word = 0; word < layout.words; word++, from += 4 * panel_rows) {
            std::memcpy(block + layout.bytes_before + 4 * word, from + 4 * lane, 4);
        }
        restore(layout.type, block + layout.bytes_before);
        std::memcpy(block + layout.scale_offset(), from + layout.scale_bytes() * lane,
                    layout.scale_bytes());
    }
}

void dequantise_row(const Tensor * weights, int64_t row, int panel_rows, float * out) {
    const TypeTraits & traits = *ggml.type_traits(weights->type);
    for (size_t at = 0; at < weights->nb[1]; at += traits.type_size, out += traits.blck_size) {
        alignas(4) char block[2 * SLAB];  // No format has as much as 16 bits a weight.
        unrepack(weights, row * weights->nb[1] + at, traits.type_size, panel_rows, block);
        traits.to_float(block, out, traits.blck_size);
    }
}

}  // namespace simonlm

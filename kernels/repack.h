// The layout of repacked weights.
//
// A matrix is cut into panels of 16 or 32 rows, as many as two vectors have lanes. Within a panel,
// the rows' quantised blocks are transposed in 32-bit words: first word 0 of every row, then word
// 1, and so on. A vector then holds four bytes of each of its rows, which is what a dot product
// instruction takes, so the kernels never shuffle. No byte is added, except that zero rows fill
// the last panel, and only Q5_0 and Q6_K have their bits moved within a block.
#pragma once

#include "ggml_abi.h"

namespace simonlm {

bool can_repack(Type type);

size_t repacked_size(const Tensor * weights, int panel_rows);

// Write `source`, a whole tensor in ggml's layout, to `weights`.
void repack(Tensor * weights, const void * source, int panel_rows, int threads);

// Change the type and strides of `weights` to a smaller type's, which fits in the same memory.
// Return `source` in that type and in ggml's layout, for `repack`.
std::vector<char> requantise(Tensor * weights, const void * source, Type type, int threads);

// Read whole blocks back in ggml's layout, in which `offset` and `size` count bytes.
void unrepack(const Tensor * weights, size_t offset, size_t size, int panel_rows, void * out);

void dequantise_row(const Tensor * weights, int64_t row, int panel_rows, float * out);

}  // namespace simonlm

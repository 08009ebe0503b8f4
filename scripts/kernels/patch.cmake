# Puts this folder's headers to work in the copy of llama.cpp that is being built. Give this file's
# absolute path as -DCMAKE_PROJECT_ggml_INCLUDE.

set(attention_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/ops.cpp")
set(dot_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/arch/x86/quants.c")
set(repacked_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/repack.cpp")
set(plain_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/ggml-cpu.c")
file(READ "${attention_file}" patched_text)
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" OR patched_text MATCHES "tiles_pay")
    return()
endif()

function(patch old new)
    string(FIND "${patched_text}" "${old}" place)
    if(place EQUAL -1)
        message(FATAL_ERROR "this llama.cpp has no `${old}`; update ${CMAKE_CURRENT_LIST_FILE}")
    endif()
    string(REPLACE "${old}" "${new}" patched_text "${patched_text}")
    set(patched_text "${patched_text}" PARENT_SCOPE)
endfunction()

patch("#include <cmath>" "#include <cmath>\n#include \"${CMAKE_CURRENT_LIST_DIR}/tiles.h\"")
patch("neq1 >= Q_TILE_SZ" "(neq1 >= Q_TILE_SZ || tiles_pay(dst->src[3], neq1, dr))")

# Compute only the rows of a tile that hold a token.
patch("K_f32, Q_TILE_SZ," "K_f32, tile_rows,")
patch("V32, Q_TILE_SZ," "V32, tile_rows,")
patch("tq = 0; tq < Q_TILE_SZ" "tq = 0; tq < tile_rows")

# Start the loop that transposes the keys where ours has stopped.
set(key_loop "; tk < kv_tile; tk++) {\n                const char * k_data")
set(key_of "[&](int i) { return (const char *) k->data + kv_row(ic + i)*nbk1 + ik2*nbk2 + ik3*nbk3; }")
patch("tk = 0${key_loop}" "tk = tiles_transpose(K_f32, k, kv_tile, ${key_of})${key_loop}")

file(WRITE "${attention_file}" "${patched_text}")

file(READ "${dot_file}" patched_text)
patch("#include <math.h>" "#include <math.h>\n#include \"${CMAKE_CURRENT_LIST_DIR}/prefetch.h\"")
set(six_bit_block "const uint8_t * GGML_RESTRICT q4 = x[i].ql;")
patch("${six_bit_block}" "prefetch_beyond(x + i); ${six_bit_block}")
file(WRITE "${dot_file}" "${patched_text}")

# Offer each thread's share of a multiplication to products.h first.
file(READ "${repacked_file}" patched_text)
patch("#include \"repack.h\"" "#include \"repack.h\"\n#include \"${CMAKE_CURRENT_LIST_DIR}/products.h\"")
set(share "op, params->wdata, true, src0_start, src0_end, src1_start, src1_end")
set(kernels "// If there are more than three rows in src1")
patch("${kernels}" "if (INTER_SIZE == 8 && NB_COLS == 8 && simonlm_multiply(${share})) return; ${kernels}")
file(WRITE "${repacked_file}" "${patched_text}")

file(READ "${plain_file}" patched_text)
set(ranges "int64_t, int64_t, int64_t, int64_t")
set(declared "bool simonlm_multiply(struct ggml_tensor *, const void *, bool, ${ranges});")
set(share "dst, wdata, false, ir0_start, ir0_end, ir1_start, ir1_end")
set(kernels "// block-tiling attempt")
patch("${kernels}" "${declared} if (simonlm_multiply(${share})) return; ${kernels}")
file(WRITE "${plain_file}" "${patched_text}")

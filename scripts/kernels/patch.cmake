# Puts tiles.h and prefetch.h to work in the copy of llama.cpp that is being built. Give this file's
# absolute path as -DCMAKE_PROJECT_ggml_INCLUDE.

set(attention_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/ops.cpp")
set(products_file "${PROJECT_SOURCE_DIR}/src/ggml-cpu/arch/x86/quants.c")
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

file(READ "${products_file}" patched_text)
patch("#include <math.h>" "#include <math.h>\n#include \"${CMAKE_CURRENT_LIST_DIR}/prefetch.h\"")
set(six_bit_block "const uint8_t * GGML_RESTRICT q4 = x[i].ql;")
patch("${six_bit_block}" "prefetch_beyond(x + i); ${six_bit_block}")
file(WRITE "${products_file}" "${patched_text}")

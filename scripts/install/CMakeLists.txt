# Builds the libraries that SimonLM loads, and nothing else, from the llama.cpp at LLAMA_SOURCE.
cmake_minimum_required(VERSION 3.21)
project(simonlm-llama C CXX)

set(CMAKE_BUILD_TYPE Release CACHE STRING "")
set(BUILD_SHARED_LIBS ON CACHE BOOL "")
set(LLAMA_ALL_WARNINGS OFF CACHE BOOL "")
set(LLAMA_OPENSSL OFF CACHE BOOL "")
set(LLAMA_BUILD_MTMD ON CACHE BOOL "")
# With video, mtmd would pass a client's file to whatever ffmpeg is on the PATH.
set(MTMD_VIDEO OFF CACHE BOOL "")
set(GGML_RPC ON CACHE BOOL "")

# The libraries are copied elsewhere, so they must find each other by a relative path.
if(APPLE)
    set(CMAKE_INSTALL_RPATH "@loader_path")
else()
    set(CMAKE_INSTALL_RPATH "$ORIGIN")
endif()
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

add_subdirectory("${LLAMA_SOURCE}" llama.cpp)

# Most of libllama and libmtmd loads models or describes their graphs, and compiles much sooner at
# -O1. ggml, and the files that work on every step, token or pixel, stay fully optimised.
set(hot_files
    src/llama-batch.cpp
    src/llama-context.cpp
    src/llama-graph.cpp
    src/llama-kv-cache.cpp
    src/llama-sampler.cpp
    src/llama-vocab.cpp
    src/unicode.cpp
    tools/mtmd/mtmd-image.cpp
)
list(TRANSFORM hot_files PREPEND "${LLAMA_SOURCE}/")
target_compile_options(llama PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_options(mtmd PRIVATE $<$<CONFIG:Release>:-O1>)
set_source_files_properties(${hot_files} TARGET_DIRECTORY llama mtmd
    PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

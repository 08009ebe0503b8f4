#!/bin/sh
# Prints CMAKE_ARGS for a llama.cpp that runs on other machines: cmake-args.sh cpu|cuda
set -eu

# ggml's CPU backend is built once for each kind of CPU, and the best is chosen at run time. These
# modules are installed as programs, so their folder must be the binding's libraries'.
printf '%s' "-DGGML_NATIVE=OFF -DGGML_BACKEND_DL=ON -DGGML_CPU_ALL_VARIANTS=ON"
printf '%s' " -DCMAKE_INSTALL_BINDIR=llama_cpp/lib -DMTMD_VIDEO=OFF -DGGML_RPC=ON"
if [ "$1" = cuda ]; then
    # The defaults cover Turing, Ampere, Ada, Hopper and Blackwell.
    defaults="75-real;80-real;86-real;89-real;90;100-real;120a-real"
    printf '%s' " -DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF"
    printf '%s' " -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES:-$defaults}"
fi

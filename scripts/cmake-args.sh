#!/bin/sh
# Prints CMAKE_ARGS for a llama.cpp that runs on other machines: cmake-args.sh cpu|cuda
set -eu

# Target any x86-64 CPU with AVX2. By default llama.cpp uses every instruction of the build machine.
printf '%s' "-DLLAVA_BUILD=OFF -DGGML_NATIVE=OFF -DGGML_AVX=ON -DGGML_AVX2=ON -DGGML_BMI2=ON"
printf '%s' " -DGGML_FMA=ON -DGGML_F16C=ON -DGGML_AVX512=OFF"
if [ "$1" = cuda ]; then
    # The defaults cover Turing, Ampere, Ada, Hopper and Blackwell.
    defaults="75-real;80-real;86-real;89-real;90;100-real;120a-real"
    printf '%s' " -DGGML_CUDA=ON -DGGML_CUDA_NCCL=OFF"
    printf '%s' " -DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES:-$defaults}"
fi

#!/usr/bin/env bash
# SGLang's own source on the CPU, without its GPU libraries.
. "$(dirname "$0")/common.sh"
begin sglang
GPU_ONLY='torch|cuda|flashinfer|humming|nvidia-(cutlass|mathdx)|nvshmem|quack|sgl-|sglang-kernel|tilelang|tml-'
UNUSED='timm|outlines|modelscope|py-spy|datasets|kernels|build'
install_for_cpu sglang==1.0.1 "$GPU_ONLY|$UNUSED" dill
# On a CPU it imports this one function from vLLM, and never calls it.
mkdir -p "$SITE/vllm"
touch "$SITE/vllm/__init__.py"
echo 'rotary_embedding = None' > "$SITE/vllm/_custom_ops.py"
finish

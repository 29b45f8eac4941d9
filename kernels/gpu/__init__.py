"""Triton kernels for NVIDIA GPUs. Dense 16-bit products are left to cuBLAS."""

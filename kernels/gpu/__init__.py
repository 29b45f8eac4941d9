"""Triton kernels for NVIDIA GPUs. Matrix products are left to cuBLAS."""

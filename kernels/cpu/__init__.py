"""The tuned CPU kernels: Numba, compiled for the host on first use and cached on disk."""

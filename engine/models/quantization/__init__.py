"""Quantized checkpoints: what their configs say, and how their tensors are read."""

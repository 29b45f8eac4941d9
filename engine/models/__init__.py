"""Model families, written in the operations of `kernels.interface`."""

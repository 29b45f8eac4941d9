"""Which tokens run in each step, and which KV blocks hold them. Pure Python: no tensors, clock or sockets."""

"""Disaggregated prefill: a decode replica imports the KV blocks that a prefill replica exports."""

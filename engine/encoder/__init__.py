"""Encoder models, for embeddings and rerank. They keep no cache, so they have a small engine of their own."""

"""The inference engine. Workers import `frontend`, `models` and the messages; only `execution` needs torch."""

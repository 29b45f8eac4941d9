"""The inference engine. Only `engine.process` and what it imports load torch."""

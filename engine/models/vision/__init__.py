"""Vision models: a vision encoder in front of one of our decoders, one file a family."""

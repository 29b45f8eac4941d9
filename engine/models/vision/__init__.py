"""Vision models: one of transformers' vision encoders in front of one of our decoders, one file a family."""

"""Model families and their checkpoints. Workers read configs from here too, so only `loader` imports torch."""

"""Text in and out. The worker runs this, so that none of it holds the interpreter lock of the engine process."""

"""The backends for Slackwater's own engine, which runs as a child process of the worker."""

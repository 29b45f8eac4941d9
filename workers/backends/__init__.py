"""What runs a worker's model: Slackwater's own engine, or an attached server."""

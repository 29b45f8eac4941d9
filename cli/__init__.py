"""The `slackwater` command: the only place that starts and wires processes."""

"""The engine worker (puller, gate, backends) and the background tasks."""

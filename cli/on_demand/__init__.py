"""The loader: it starts a worker for an on-demand model that has work, and stops it again."""

"""Wire formats, to and from `core` types."""

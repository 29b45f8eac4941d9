"""Request, result, usage, error and settings types. Standard library only."""

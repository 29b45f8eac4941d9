"""Anthropic's wire formats: Messages, Message Batches and models."""

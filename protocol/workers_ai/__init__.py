"""Cloudflare's API: Workers AI's `ai/run`, its batches, and event subscriptions."""

"""Webhook endpoints, the outbox of events, and the log of deliveries."""

"""The durable queue: submitting batches, leasing and finishing their items, and purging them."""

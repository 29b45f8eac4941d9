"""The SQL store: tables, every queue transition, the outbox and the doorbell."""

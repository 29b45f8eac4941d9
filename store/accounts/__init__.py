"""Accounts, with their keys, rate limits and usage, and the logins and audit log of operators."""

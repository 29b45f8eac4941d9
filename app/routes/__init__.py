"""One module for each group of routes."""

ACCOUNT = "/client/v4/accounts/{account_id}/ai"
"""Where Workers AI's routes live. The key decides the account, so the id in the path is never read."""

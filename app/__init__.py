"""The gateway: routes, auth, limits and the choice of worker."""

"""Constants for stating limits."""

MB = 1 << 20
MAX_INT32 = 2**31 - 1

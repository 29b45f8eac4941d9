"""The gateway's bulk work: uploads, validation of input files, and results, paced behind sync requests."""

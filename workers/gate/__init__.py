"""The utilization gate, which gives a device back to other programs, and the probes that it reads."""

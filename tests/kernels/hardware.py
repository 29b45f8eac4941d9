"""GPUs for the kernels to be configured and compiled for."""

from slackwater.kernels.gpu.hardware import Hardware

A100, H100 = Hardware((8, 0), 163, 108), Hardware((9, 0), 227, 132)
GPUS = {"RTX 3090": Hardware((8, 6), 99, 82), "A100": A100, "RTX 4090": Hardware((8, 9), 99, 128), "H100": H100}

"""Compiles the sampling kernels as the start-up check launches them, and prints what each one needs as JSON.

Its arguments are one of `GPUS`, the dtype of the logits and the size of the vocabulary.
"""

import json
import sys

import torch

from slackwater.engine.execution.gpu.sampler_check import disagreements
from tests.kernels.compiling import TYPES, describe, variants
from tests.kernels.hardware import GPUS

TYPES |= {torch.int64: "*i64", torch.uint8: "*u8"}

if __name__ == "__main__":
    gpu, dtype, vocab_size = GPUS[sys.argv[1]], getattr(torch, sys.argv[2]), int(sys.argv[3])
    compiled = variants(gpu, lambda _: disagreements(vocab_size, "cpu", dtype, 1))
    print(json.dumps({name: describe(each) for name, each in compiled.items()}))

"""Compiles the variants that the backend launches, with no GPU, and prints what each one needs as JSON.

It runs as a process of its own, because under the interpreter Triton has nothing to compile. Its arguments are one of
`GPUS` and one of `SETS`.
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from slackwater.kernels.gpu import backend, check
from slackwater.kernels.interface import Heads, LatentHeads
from slackwater.kernels.reference import FP8
from tests.kernels.compiling_products import EVERY, EVERY_FP8, ONE, multiply
from tests.kernels.hardware import GPUS

BF16, FP16 = torch.bfloat16, torch.float16
TYPES = {BF16: "*bf16", FP16: "*fp16", torch.float32: "*fp32", FP8: "*fp8e4nv"}
TYPES |= {torch.int8: "*i8", torch.int16: "*i16", torch.int32: "*i32"}


def attend(hardware, heads, dtype, kv_dtype=None, long_prefill=False):
    """Every kernel of the start-up check."""
    kernels = backend.TritonKernels("cpu", dtype, heads, kv_dtype, hardware)
    spans = [(0, 1), (0, 33)]
    with np.errstate(all="ignore"):
        for each in (spans, [(0, backend.WIDE_FROM_TOKENS)]) if long_prefill else (spans,):
            check.disagreements(kernels, heads, (4096, 14336), [None], each)


def common(hardware):
    """Both dtypes take the same memory. Between two GPUs, each shape of heads gets both."""
    dtypes = (FP16, BF16) if hardware.has_fp8 else (BF16, FP16)
    for heads, dtype in zip((Heads(32, 8, 128), Heads(9, 3, 64)), dtypes, strict=True):
        attend(hardware, heads, dtype)
    multiply(hardware, *ONE[hardware.has_fp8], both=False)


def attention(hardware):
    for heads, dtype in ((Heads(16, 8, 256), BF16), (Heads(32, 8, 128), BF16), (Heads(9, 3, 64), FP16)):
        for kv_dtype in (None, FP8):
            attend(hardware, heads, dtype, kv_dtype, long_prefill=True)


def latent(hardware):
    for count, dtype in {16: BF16, 20: FP16, 128: BF16}.items():  # one for each width of a short tile
        for kv_dtype in (None, FP8):
            attend(
                hardware, LatentHeads(count, 1, 576, 64, nope=16, value=16, interleaved=count != 20), dtype, kv_dtype
            )


def products(hardware):
    for each in EVERY:
        multiply(hardware, *each, fast=False)


def fp8(hardware):
    for each in EVERY_FP8:
        multiply(hardware, *each)


SETS = {each.__name__: each for each in (common, attention, latent, products, fp8)}


def compile_for(hardware, kernel, arguments, constants):
    constants = dict(constants)
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
    signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for index, (name, value) in enumerate(zip(kernel.arg_names, arguments, strict=False)):
        if value is None:
            constants[name] = None
            continue
        signature[name] = TYPES[value.dtype] if torch.is_tensor(value) else "i32" if type(value) is int else "fp32"
        if torch.is_tensor(value):
            assert value.data_ptr() % 16 == 0, f"{name} is not aligned"
            aligned[(index,)] = [["tt.divisibility", 16]]
    target = GPUTarget("cuda", 10 * hardware.capability[0] + hardware.capability[1], 32)
    return triton.compile(ASTSource(kernel, signature, constants, aligned), target, options)


def variants(hardware, launch_all):
    """Each compiled kernel, by a name that has its types and constants."""
    seen = {}

    def record(kernel, _, *arguments, **constants):
        types = [TYPES[each.dtype] for each in arguments if torch.is_tensor(each)]
        seen[f"{kernel.__name__} {types} {constants}"] = kernel, arguments, constants

    backend.launch = record
    launch_all(hardware)
    return {name: compile_for(hardware, *launch) for name, launch in seen.items()}


def describe(compiled):
    products = [line for line in compiled.asm["ptx"].splitlines() if "mma.sync" in line or "wgmma.mma" in line]
    return {
        "shared": compiled.metadata.shared,
        "cubin": len(compiled.asm["cubin"]),
        "tensor_cores": bool(products),
        "fp8_cores": any("e4m3" in line for line in products),
    }


if __name__ == "__main__":
    print(json.dumps({name: describe(each) for name, each in variants(GPUS[sys.argv[1]], SETS[sys.argv[2]]).items()}))

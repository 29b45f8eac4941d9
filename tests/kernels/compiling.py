"""Compiles every variant that the backend launches, with no GPU, and prints each one's shared memory as JSON.

It runs as a process of its own, because under the interpreter Triton has nothing to compile. Its arguments are
the architecture, and a dtype for each of `HEADS` or the word "products".
"""

import json
import sys

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from slackwater.kernels.gpu import backend, check
from slackwater.kernels.interface import Heads
from tests.kernels import compiling_products

HEADS = [Heads(32, 8, 128), Heads(9, 3, 64)]
TYPES = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32", torch.int32: "*i32"}
TYPES |= {torch.int8: "*i8", torch.int16: "*i16"}


def launches(dtype, heads, architecture):
    seen = []
    backend.launch = lambda kernel, _, *arguments, **constants: seen.append((kernel, arguments, constants))
    kernels = backend.TritonKernels("cpu", dtype, heads)
    kernels.tall_stages = 5 if architecture == 90 else 3
    with np.errstate(all="ignore"):
        check.disagreements(kernels, heads, (heads.query * heads.size, 14336), [None], [(0, 1), (0, 33)])
    return seen


def compile_for(architecture, kernel, arguments, constants):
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
    return triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", architecture, 32), options
    )


def chosen_launches(architecture, choices):
    if choices == ["products"]:
        return [(each[1], compiling_products.launches(*each, both=True)) for each in compiling_products.EVERY]
    dtypes, product = [getattr(torch, name) for name in choices], compiling_products.ONE[architecture]
    others = [(dtype, launches(dtype, heads, architecture)) for dtype, heads in zip(dtypes, HEADS, strict=True)]
    return [*others, (product[1], compiling_products.launches(*product, both=False))]


if __name__ == "__main__":
    architecture, variants = int(sys.argv[1]), []
    for dtype, seen in chosen_launches(architecture, sys.argv[2:]):
        for kernel, arguments, constants in seen:
            compiled = compile_for(architecture, kernel, arguments, constants)
            variants.append(
                {
                    "name": f"{kernel.__name__} {dtype} {constants}",
                    "shared": compiled.metadata.shared,
                    "cubin": len(compiled.asm["cubin"]),
                    "tensor_cores": "mma" in compiled.asm["ptx"],
                }
            )
    print(json.dumps(variants))

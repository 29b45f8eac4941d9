"""Launches routing, and expert and quantized products, for `tests.kernels.compiling` to compile."""

import itertools

import torch

from slackwater.kernels.gpu import backend
from slackwater.kernels.gpu.tiling import HEIGHTS
from slackwater.kernels.interface import Heads, Routing
from tests.kernels.weights import FORMATS, random_weight

SOFTMAX, SIGMOID = Routing(8), Routing(8, "sigmoid", groups=8, top_groups=4)
ONE = {False: ("fp8-blocks", torch.bfloat16, 16, None), True: ("int4", torch.bfloat16, 16, SIGMOID)}
"""By whether the GPU has FP8: a format, the activations' dtype, the tile's height, and any routing."""
LAYERS = [(torch.bfloat16, SIGMOID), (torch.float16, SOFTMAX), (torch.bfloat16, None), (torch.float16, None)]
EVERY = [
    (name, dtype, height, routing)
    for (name, height), (dtype, routing) in zip(itertools.product(FORMATS, HEIGHTS), itertools.cycle(LAYERS))
]
"""Every format at every height. The dtype and the kind of layer take turns."""
EVERY_FP8 = [
    (name, dtype, height, routing)
    for name, height, (dtype, routing) in itertools.product(("fp8", "fp8-blocks"), HEIGHTS, LAYERS[1:3])
]


def multiply(hardware, name, dtype, height, routing, both=True, fast=True):
    """A layer's first product, and with `both` its second."""
    kernels = backend.TritonKernels("cpu", dtype, Heads(1, 1, 16), hardware=hardware)
    if not fast:
        kernels.fast_paths.clear()
    weight = random_weight(name, 128, 1024)[0]
    gated, plain = kernels.gated_matrix(weight, weight), kernels.matrix([weight], [] if routing else [torch.ones(128)])
    x = torch.zeros(height * 16 if routing else height, 1024, dtype=dtype)
    assignment = [kernels.route(x, kernels.router(torch.zeros(128, 1024), None, routing))] if routing else []
    (kernels.expert_swiglu if routing else kernels.swiglu)(x, gated, *assignment)
    if both:
        (kernels.expert_linear if routing else kernels.linear)(x, plain, *assignment)

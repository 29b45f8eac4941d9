"""Like `compiling`, for latent attention at its real sizes. Its argument is the architecture."""

import json
import sys

import torch

from slackwater.kernels.gpu import backend, check
from slackwater.kernels.interface import LatentHeads
from tests.kernels.compiling import compile_for

DTYPES = {16: torch.bfloat16, 20: torch.float16, 128: torch.bfloat16}  # by heads: one for each width of a short tile

if __name__ == "__main__":
    architecture, seen = int(sys.argv[1]), []
    backend.launch = lambda kernel, _, *arguments, **constants: seen.append((kernel, arguments, constants))
    for count, dtype in DTYPES.items():
        heads = LatentHeads(count, 1, 576, 64, nope=16, value=16, interleaved=count != 20)
        kernels = backend.TritonKernels("cpu", dtype, heads)
        kernels.hopper = architecture == 90
        check.disagreements(kernels, heads, (16, 16), [None], [(0, 1), (0, 33)])
    latent = [each for each in seen if each[0].__name__.endswith("latent")]
    print(json.dumps([(each[0].__name__, compile_for(architecture, *each).metadata.shared) for each in latent]))

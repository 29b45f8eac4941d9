"""BERT's layers on the tuned CPU kernels, with no padding. The embeddings and the head stay transformers' own."""

from typing import Any

import numba
import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from slackwater.kernels.cpu.encoder import BidirectionalAttention, add_layer_norm
from slackwater.kernels.cpu.strassen import WIDTH_MULTIPLE, StrassenLinear
from slackwater.kernels.interface import Floats

_WITH_BERT_LAYERS = ("bert", "electra", "roberta", "xlm-roberta")


def replace_layers(model: Any) -> bool:
    """Returns False, and leaves the model as it is, if the kernels do not cover its layers."""
    config = model.config
    if config.model_type not in _WITH_BERT_LAYERS or config.hidden_act != "gelu" or config.is_decoder:
        return False
    if config.hidden_size % WIDTH_MULTIPLE or config.intermediate_size % WIDTH_MULTIPLE:
        return False
    threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    torch.set_num_threads(threads)  # Numba shares OpenMP with torch, and raises its thread count as it starts.
    layers, encoder = model.base_model.encoder.layer, _Encoder(config.num_attention_heads, threads)
    while layers:  # One at a time, so that the weights are never all held twice.
        encoder.layers.append(_Layer(layers.pop(0), threads))
    model.base_model.encoder = encoder
    return True


class _PackedLinear(torch.nn.Linear):
    """One or several linear layers side by side. It is a `Linear` so that `ModuleSegments` cuts before it."""

    def __init__(self, linears: list[torch.nn.Linear], threads: int, *, gelu: bool = False) -> None:
        torch.nn.Module.__init__(self)  # `Linear` would allocate a weight.
        weight, bias = torch.cat([each.weight for each in linears]), torch.cat([each.bias for each in linears])
        self._multiply = StrassenLinear(weight.detach(), bias.detach(), threads, gelu=gelu)

    def forward(self, x: Floats) -> Floats:  # type: ignore[override]
        return self._multiply(x)


class _Output(torch.nn.Module):
    """How both halves of a layer end: a product, the residual sum and a LayerNorm."""

    def __init__(self, output: Any, threads: int) -> None:
        super().__init__()
        norm, self._dense = output.LayerNorm, _PackedLinear([output.dense], threads)
        self._norm = norm.weight.detach().numpy().copy(), norm.bias.detach().numpy().copy(), float(norm.eps)

    def forward(self, x: Floats, residual: Floats) -> Floats:
        out: Floats = self._dense(x)
        add_layer_norm(out, residual, *self._norm)
        return out


class _Layer(torch.nn.Module):
    def __init__(self, layer: Any, threads: int) -> None:
        super().__init__()
        attention = layer.attention.self
        self._qkv = _PackedLinear([attention.query, attention.key, attention.value], threads)
        self._attention_output = _Output(layer.attention.output, threads)
        self._up = _PackedLinear([layer.intermediate.dense], threads, gelu=True)
        self._output = _Output(layer.output, threads)

    def forward(self, x: Floats, attend: BidirectionalAttention) -> Floats:
        x = self._attention_output(attend(self._qkv(x)), x)
        out: Floats = self._output(self._up(x), x)
        return out


class _Encoder(torch.nn.Module):
    def __init__(self, heads: int, threads: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList()
        self._heads, self._threads = heads, threads

    def forward(self, hidden_states: torch.Tensor, *, token_mask: torch.Tensor, **_: object) -> Any:
        """`hidden_states` is [texts, longest, width], and `token_mask` is 0 at its padding."""
        padded, lengths = hidden_states.numpy(), token_mask.numpy().sum(1)
        # The product takes rows in pairs. A text of odd length repeats its last token, so that no pair spans two texts
        # and a text's result does not depend, even by rounding, on what it is batched with.
        rows = lengths + lengths % 2
        texts, positions = np.nonzero(np.arange(rows.max()) < rows[:, None])
        x, is_token = padded[texts, np.minimum(positions, lengths[texts] - 1)], positions < lengths[texts]
        attend = BidirectionalAttention(lengths, rows, self._heads, x.shape[1] // self._heads, self._threads)
        for layer in self.layers:
            x = layer(x, attend)
        padded[texts[is_token], positions[is_token]] = x[is_token]
        return BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=hidden_states)

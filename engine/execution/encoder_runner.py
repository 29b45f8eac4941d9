"""The model runner for an encoder: one of transformers' models, with pooling, on its device."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from slackwater.core.errors import StartupError
from slackwater.core.models import Device
from slackwater.core.requests import Pooling
from slackwater.engine.execution.forward_pass import ForwardPass
from slackwater.engine.execution.module_segments import ModuleSegments
from slackwater.engine.execution.request_state import RequestState
from slackwater.engine.inputs import TokenizedText
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.outputs import Floats
from slackwater.engine.scheduling.encoder_scheduler import EncoderSchedulerOutput

_MAX_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}


class EncoderRunner:
    """An encoder computes in float32, so that vectors from different devices agree."""

    def __init__(self, checkpoint: EncoderCheckpoint, device: Device) -> None:
        import transformers  # A decoder's engine starts seconds sooner without it.

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind: Any = transformers.AutoModelForSequenceClassification if checkpoint.scores else transformers.AutoModel
        model, report = kind.from_pretrained(checkpoint.folder, dtype=torch.float32, output_loading_info=True)
        if missing := [name for name in report["missing_keys"] if checkpoint.scores or "pooler" not in name]:
            raise StartupError(f"The weights of {checkpoint.name} lack {missing[0]}: download the model again.")
        self._mask_name = "attention_mask"
        if device.kind == "cpu" and checkpoint.pooling:
            from slackwater.engine.execution.unpadded_bert import replace_layers  # A GPU host need not have Numba.

            if replace_layers(model):  # transformers hands on an argument that it does not know, without expanding it.
                self._mask_name = "token_mask"
        self.max_step_tokens = _MAX_STEP_TOKENS[device.kind]
        self._model, self._checkpoint, self._device = model.to(device.kind).eval(), checkpoint, device.kind
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        self._segments = ModuleSegments(model)
        self._encode([TokenizedText([0], [0])], ["mean"])  # The first call is slow, and no request should pay for it.

    def prepare_step(self, output: EncoderSchedulerOutput, states: Mapping[int, RequestState]) -> ForwardPass[Floats]:
        results: list[Floats] = []
        segments = self._segments.of(lambda: results.append(self._encode(output.texts, output.poolings)))
        return ForwardPass(segments, lambda: results[0])

    def _encode(self, texts: list[TokenizedText], poolings: list[Pooling]) -> Floats:
        """[texts, width], or [texts, 1] for a model that scores."""
        cells = np.zeros((3, len(texts), max(len(text.token_ids) for text in texts)), np.int64)
        cells[0] = self._model.config.pad_token_id or 0
        for row, text in enumerate(texts):
            cells[:, row, : len(text.token_ids)] = *text, [1] * len(text.token_ids)
        token_ids, type_ids, mask = torch.from_numpy(cells).to(self._device)
        types = {"token_type_ids": type_ids} if self._takes_types else {}
        if self._checkpoint.pooling is None:
            # Attention is causal, so no token sees the padding after it, and no mask of [length, length] is needed.
            states = self._model(input_ids=token_ids, use_cache=False).last_hidden_state
            result = states[torch.arange(len(texts), device=self._device), mask.sum(1) - 1]
        else:
            output = self._model(input_ids=token_ids, **{self._mask_name: mask}, **types)
            result = output.logits if self._checkpoint.scores else _pool(output.last_hidden_state, mask, poolings)
        if self._checkpoint.scores:
            result = result.sigmoid() if self._checkpoint.sigmoid else result
        elif self._checkpoint.normalizes:
            result = torch.nn.functional.normalize(result)
        outputs: Floats = result.cpu().numpy()
        return outputs


def _pool(states: torch.Tensor, mask: torch.Tensor, poolings: list[Pooling]) -> torch.Tensor:
    """From [texts, longest, width] to [texts, width]."""
    first_only = torch.tensor([pooling == "cls" for pooling in poolings], device=states.device)
    weights = mask.float()
    weights[:, 1:] *= ~first_only[:, None]
    return (weights[:, None] @ states)[:, 0] / weights.sum(1, keepdim=True)

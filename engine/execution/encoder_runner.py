"""An encoder in transformers, on its device."""

import inspect
from collections.abc import Generator
from typing import Any

import numpy as np
import torch

from slackwater.core.errors import StartupError
from slackwater.core.requests import Pooling
from slackwater.engine.encoder.loop import EncoderEngine
from slackwater.engine.execution.devices import open_device
from slackwater.engine.execution.sampler import Floats
from slackwater.engine.execution.segments import in_pieces, make_pausable
from slackwater.engine.messages import Loaded
from slackwater.engine.models.encoder_checkpoint import EncoderCheckpoint
from slackwater.engine.scheduling.encoder_scheduler import EncoderLoad, Text
from slackwater.engine.shared_state import SharedDeviceState

_STEP_TOKENS = {"cpu": 1024, "cuda": 16384}


class Encoder:
    """It computes in float32, in which vectors from any device agree."""

    def __init__(self, checkpoint: EncoderCheckpoint, device: str) -> None:
        import transformers  # A decoder's engine starts seconds sooner without it.

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        kind: Any = transformers.AutoModelForSequenceClassification if checkpoint.scores else transformers.AutoModel
        model, report = kind.from_pretrained(checkpoint.folder, dtype=torch.float32, output_loading_info=True)
        if missing := [name for name in report["missing_keys"] if checkpoint.scores or "pooler" not in name]:
            raise StartupError(f"The weights of {checkpoint.name} lack {missing[0]}: download the model again.")
        self._model, self._checkpoint, self._device = model.to(device).eval(), checkpoint, device
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        make_pausable(model)

    def encode(self, texts: list[Text], poolings: list[Pooling]) -> Generator[None, None, Floats]:
        """[texts, width], or [texts, 1] for a model that scores."""
        try:
            return (yield from in_pieces(lambda: self._outputs(texts, poolings)))
        except torch.OutOfMemoryError as error:
            raise MemoryError from error

    def _outputs(self, texts: list[Text], poolings: list[Pooling]) -> Floats:
        cells = np.zeros((3, len(texts), max(len(text.token_ids) for text in texts)), np.int64)
        cells[0] = self._model.config.pad_token_id or 0
        for row, text in enumerate(texts):
            cells[:, row, : len(text.token_ids)] = *text, [1] * len(text.token_ids)
        token_ids, type_ids, mask = torch.from_numpy(cells).to(self._device)
        types = {"token_type_ids": type_ids} if self._takes_types else {}
        output = self._model(input_ids=token_ids, attention_mask=mask, **types)
        if self._checkpoint.scores:
            result = output.logits.sigmoid() if self._checkpoint.sigmoid else output.logits
        else:
            first_only = torch.tensor([pooling == "cls" for pooling in poolings], device=self._device)
            weights = mask.float()
            weights[:, 1:] *= ~first_only[:, None]
            result = (weights[:, None] @ output.last_hidden_state)[:, 0] / weights.sum(1, keepdim=True)
            if self._checkpoint.normalizes:
                result = torch.nn.functional.normalize(result)
        outputs: Floats = result.cpu().numpy()
        return outputs


def start_encoder(load: EncoderLoad, link: Any) -> EncoderEngine:
    device = open_device(load.device)
    torch.set_num_threads(load.threads or torch.get_num_threads())
    encoder = Encoder(load.checkpoint, device.kind)
    for _ in encoder.encode([Text([0], [0])], ["mean"]):
        pass
    board = SharedDeviceState(load.board_dir, device)
    board.take_seat()
    link.send(Loaded(device, load.context_length, 0, board.seat))
    return EncoderEngine(encoder.encode, _STEP_TOKENS[device.kind], link, board)

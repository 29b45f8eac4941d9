"""A real mixture of experts through the real service, against transformers in float32."""

import pytest
import torch
import transformers

from tests.support.models import MIXTURE_OF_EXPERTS as MODEL
from tests.support.serving import Serve

QUESTIONS = ["What is the capital of France?", "Count from one to ten in words."]
CHATS = [[{"role": "user", "content": question}] for question in QUESTIONS]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shortfall():
    """How far the worst token of an answer is below transformers' best logit at its place."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def of(messages, answer):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        tokens = tokenizer.encode(answer, add_special_tokens=False)
        with torch.inference_mode():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        return float((logits.max(1).values - logits[range(len(tokens)), tokens]).max())

    return of


# Rounding flips the choice between nearly tied experts. In transformers' own bfloat16, that moves this model's leading
# log probabilities by about 1.
@pytest.mark.parametrize(
    ("flags", "most"),
    [(["--cpu-dtype", "float32"], 0), ([], 2), (["--quantize", "int8"], 2)],
    ids=["float32", "16-bit", "int8"],
)
def test_granite_moe_answers_live_and_queued_as_transformers_does(shortfall, tmp_path, flags, most):
    requests = [{"messages": messages, "temperature": 0, "max_tokens": 16} for messages in CHATS]
    with Serve(tmp_path, "--model", MODEL, *flags) as server:
        server.start()
        live = [server.run(each, MODEL).json()["result"]["response"] for each in requests]
        queued = [each["result"]["response"] for each in server.responses(server.submit(requests, MODEL))]
    assert "Paris" in live[0] and "Paris" in queued[0]
    for request, answer in zip(requests * 2, live + queued, strict=True):
        assert shortfall(request["messages"], answer) <= most

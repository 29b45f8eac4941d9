"""A real mixture of experts through the real service, against transformers."""

import pytest
import torch
import transformers

from tests.support.serving import Serve

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ["What is the capital of France?", "Count from one to ten in words."]
TOKENS = 10

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, answers = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(output, skip_special_tokens=True))
    return answers


@pytest.mark.parametrize("flags", [[], ["--quantize", "int8"]], ids=["16-bit", "int8"])
def test_granite_moe_answers_live_and_queued_as_transformers_does(expected, tmp_path, flags):
    requests = [
        {"messages": [{"role": "user", "content": each}], "temperature": 0, "max_tokens": TOKENS} for each in QUESTIONS
    ]
    with Serve(tmp_path, "--model", MODEL, *flags) as server:
        server.start()
        assert [server.run(each, MODEL).json()["result"]["response"] for each in requests] == expected
        assert [each["result"]["response"] for each in server.responses(server.submit(requests, MODEL))] == expected

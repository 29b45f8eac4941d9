"""inspect_ai in batch mode, and autobatcher in both of its, against the server in the environment."""

import asyncio
import os
import sys

URL, KEY, MODEL, EMBEDDER = (os.environ[name] for name in ("URL", "KEY", "MODEL", "EMBEDDER"))
CAPITALS = {"What is the capital of France?": "Paris", "What is the capital of Japan?": "Tokyo"}


def inspect_ai(responses_api):
    from inspect_ai import Task, eval
    from inspect_ai.dataset import Sample
    from inspect_ai.model import BatchConfig
    from inspect_ai.scorer import includes

    task = Task(dataset=[Sample(input=question, target=city) for question, city in CAPITALS.items()], scorer=includes())
    (log,) = eval(
        task,
        model=f"openai/{MODEL}",
        model_base_url=f"{URL}/v1",
        model_args={"api_key": KEY, "responses_api": responses_api == "responses"},
        batch=BatchConfig(size=2, send_delay=1, tick=0.5),
        temperature=0,
        max_tokens=16,
        display="none",
    )
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1


async def autobatcher(window):
    from autobatcher import BatchOpenAI

    options = {
        "completion_window": None if window == "flex" else window,
        "batch_window_seconds": 0.2,
        "poll_interval_seconds": 0.2,
    }
    async with BatchOpenAI(api_key=KEY, base_url=f"{URL}/v1", **options) as client:
        asks = (
            client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": question}], temperature=0)
            for question in CAPITALS
        )
        for answer, city in zip(await asyncio.gather(*asks), CAPITALS.values(), strict=True):
            assert city in answer.choices[0].message.content
        assert (
            "Paris"
            in (await client.responses.create(model=MODEL, input=next(iter(CAPITALS)), temperature=0)).output_text
        )
        assert len((await client.embeddings.create(model=EMBEDDER, input="A pear.")).data[0].embedding) == 384


if __name__ == "__main__":
    inspect_ai(sys.argv[2]) if sys.argv[1] == "inspect_ai" else asyncio.run(autobatcher(sys.argv[2]))

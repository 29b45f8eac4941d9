"""The values whose bytes 73b6fa9/bytes.json records. Between them they set every field that 73b6fa9 stores or sends.

Every argument is a keyword, and neighbouring fields differ, so that two swapped fields give other bytes.
"""

import struct

from slackwater.core.activity import Activity, Snapshot
from slackwater.core.errors import Failure, Kind
from slackwater.core.models import Capabilities, Controls, Prices
from slackwater.core.requests import EncodeRequest, GenerateRequest, Image, Sampling, Tier, Tool, Tools
from slackwater.core.results import Choice, Delta, Generation, PoolingOutput, TokenLogprob, ToolCall, Usage
from slackwater.protocol.internal import Call

USAGE = Usage(prompt_tokens=40, cached_tokens=32, completion_tokens=7)
LOGPROBS = (TokenLogprob(token="é", logprob=-0.25, top=(("é", -0.25), ("e", float("-inf")))),)
TOOL_CALLS = (ToolCall(index=1, id="call_1", name="weather", arguments='{"city": "Oslo"}'),)
FAILURE = Failure(kind=Kind.CONTEXT_LENGTH_EXCEEDED, message="The prompt is too long.", param="messages")

REQUESTS = {
    "chat": GenerateRequest(
        messages=[{"role": "system", "content": "Be brief.\0"}, {"role": "user", "content": "What is é?", "name": "a"}],
        sampling=Sampling(
            temperature=0.7,
            top_p=0.9,
            top_k=40,
            presence_penalty=0.1,
            frequency_penalty=0.2,
            repetition_penalty=1.3,
            logit_bias={50: -100.0},
            seed=2**63,
            n=2,
            max_tokens=5,
            stop=("END", "\n\n"),
            ignore_eos=True,
            logprobs=1,
        ),
        tools=Tools(
            offered=(Tool(name="weather", description="The weather in a city.", parameters={"type": "object"}),),
            required=True,
            named="weather",
            parallel=False,
        ),
        schema={"type": "integer", "maximum": 2**60},
        images=(Image(url="data:image/png;base64,AAAA", message=1, offset=8, low_detail=True),),
        template_kwargs={"enable_thinking": False},
    ),
    "text": GenerateRequest(text="Once upon a time"),
    "token ids": GenerateRequest(token_ids=[1, 2, 3]),
    "rerank": EncodeRequest(
        texts=("a pear", "a wide river"), query="water", pooling="cls", truncate=True, top_k=1, dimensions=2, form="x"
    ),
    "embed": EncodeRequest(texts=("a pear",)),
    "refused": FAILURE,
}
OUTCOMES = {
    "tool calls": Generation(
        choices=(
            Choice(
                text="é\0",
                finish_reason="tool_calls",
                logprobs=LOGPROBS,
                reasoning="Look it up.",
                calls=TOOL_CALLS,
                structured=True,
            ),
            Choice(text="cut", finish_reason="length"),
        ),
        usage=USAGE,
    ),
    "vectors": PoolingOutput(usage=USAGE, vectors=(struct.pack("<2f", 1.5, -2),), pooling="cls", form="base64"),
    "scores": PoolingOutput(usage=Usage(), scores=((1, 0.75), (0, 0.5))),
    "failure": FAILURE,
}
CONTROLS = Controls(paused=True, slack=0.1, min_share=0.2, max_wait_s=60.0, max_queued=9, gate_close=0.8, gate_open=0.4)
PRICES = Prices(input=3.0, cached_input=1.0, output=15.0, queued_discount=0.25)
CAPABILITIES = Capabilities(task="rerank", vision=True, reasoning=True, tools=False, known=False)
SNAPSHOT = Snapshot(
    device_label="GPU 0",
    device_product="NVIDIA H100",
    memory_used=1000,
    memory_total=8000,
    kv_tokens=4096,
    kv_in_use=64,
    cache_hit_rate=0.5,
    others=0.125,
    sync_requests=2,
    flex_requests=3,
    sync_share=0.25,
    stuck=True,
    sm_activity=0.75,
    unreachable=True,
)
ACTIVITY = Activity(
    seconds=10.0, sync_s=2.0, queued_s=3.0, probed_s=8.0, others_s=1.0, utilized_s=6.0, items=7.0, queued_tokens=90.0
)
CALLS = {
    "generate": Call(
        request=REQUESTS["chat"],
        tier=Tier.FLEX,
        account="account",
        reject_if_busy=True,
        stream=False,
        model="m",
        request_id="id",
    ),
    "encode": Call(request=REQUESTS["rerank"], tier=Tier.SYNC, account="account"),
}
FRAMES = {
    "token": Delta(text="a"),
    "last": Delta(
        index=1,
        text="é",
        logprobs=LOGPROBS,
        finish_reason="stop",
        usage=USAGE,
        reasoning="Look it up.",
        calls=TOOL_CALLS,
        structured=True,
        pooling_output=OUTCOMES["vectors"],
    ),
    "failure": FAILURE,
}

"""The first-run model, dressed as one that thinks and calls tools, so that each server's parsers have work to do.

It was trained for neither, but it copies a pattern from the earlier turns of a chat. The weights stay as they are. Two
tokens that it knows as a pair of brackets are renamed to `<think>` and `</think>`, and it gets a chat template for tool
calls and thoughts. If an earlier turn has a thought, that template opens another, and closes it if thinking is off.
"""

import json
import shutil
from pathlib import Path

from slackwater.core.settings import FIRST_RUN_MODEL
from tests.support.models import folder_of
from tests.support.services import TOOLS

REPETITION_PENALTY = 1.1
"""The model's own default. It changes some greedy answers, which shows whether a request has overridden it."""
_RENAMED = {"{{": "<think>", "}}": "</think>"}

JINJA_TEMPLATE = r"""
{%- set history = namespace(thought=false) %}
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ ' ' + tool.function.name }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {%- set history.thought = true %}
        {{- '<think>' + message.reasoning_content + '</think>' }}
    {%- endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if history.thought %}{{ '<think>' if enable_thinking else '<think></think>' }}{% endif %}
{%- endif %}"""

GO_TEMPLATE = """{{ $thought := false }}
{{- if .Tools }}<|im_start|>system
Tools:{{ range .Tools }} {{ .Function.Name }}{{ end }}<|im_end|>
{{ end }}
{{- range .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}{{ $thought = true }}{{ end }}
{{- if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}
{{- .Content }}
{{- if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
{{ if $thought }}<think>{{ if not .Think }}</think>{{ end }}{{ end }}"""
"""The same template, in Ollama's language. Ollama takes the tags of a thought from around the last `.Thinking`."""


def thinking_model() -> Path:
    """The folder of its checkpoint, which is written anew each time."""
    source, folder = folder_of(FIRST_RUN_MODEL), TOOLS / "thinking-model"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name in ("config.json", "model.safetensors"):
        (folder / name).symlink_to((source / name).resolve())
    tokenizer_config = _read(source / "tokenizer_config.json")
    del tokenizer_config["added_tokens_decoder"]  # It would override those of tokenizer.json.
    files = {
        "tokenizer.json": _with_thought_tokens(_read(source / "tokenizer.json")),
        "tokenizer_config.json": tokenizer_config | {"chat_template": JINJA_TEMPLATE},
        "generation_config.json": _read(source / "generation_config.json") | {"repetition_penalty": REPETITION_PENALTY},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _read(path: Path) -> dict:
    return json.loads(path.read_bytes())


def _with_thought_tokens(tokenizer: dict) -> dict:
    model = tokenizer["model"]
    for old, new in _RENAMED.items():
        model["vocab"][new] = model["vocab"].pop(old)
        renamed = {"id": model["vocab"][new], "content": new, "special": False}
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | renamed)
    model["merges"] = [
        merge for merge in model["merges"] if _RENAMED.keys().isdisjoint([*merge.split(" "), merge.replace(" ", "")])
    ]
    return tokenizer

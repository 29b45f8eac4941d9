"""The `anthropic` package, through `slackwater serve --attach`, before a real llama-server."""

import pytest

from tests.support.anthropic_clients import check_a_real_model
from tests.support.llama_cpp import LlamaServer
from tests.support.serving import Serve

# The first-run model's own template knows no tools, so llama.cpp would drop them. This one writes Hermes's calls.
TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nYou can call these tools:\\n<tools>' }}
{%- for tool in tools %}{{ '\\n' }}{{ tool | tojson }}{% endfor %}{{ '\\n</tools><|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' + (message.content or '') }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}{{ call.function.arguments | tojson }}
{{- '}\\n</tool_call>' }}
{%- endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


@pytest.mark.slow
def test_the_anthropic_package(tmp_path):
    (template := tmp_path / "template.jinja").write_text(TEMPLATE)
    with (
        LlamaServer("--jinja", "--chat-template-file", template) as llama,
        Serve(tmp_path, "--attach", f"m={llama.url}", "--attach-key", llama.key) as server,
    ):
        server.start()
        check_a_real_model(server, "m", names_stop_sequences=False)

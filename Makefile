PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := app cli client core engine kernels migrations protocol store workers
LINT := .tools/lint
CLIENTS := .tools/clients
NIXL := .tools/nixl
MARKS := not slow
INSTALL := "$(BIN)/python" .ci/install.py --quiet
# More than a small machine has cores, because many tests wait on a server or a timer.
TEST_PROCESSES ?= 4

# Modules are compiled as they are first imported, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all pytest services browser inference-servers test-clients lint lock

serve: .venv/.serve
	@exec "$(BIN)/slackwater" serve $(ARGS)

# The static checks, the downloads and the compiling run side by side.
test: .venv/.dev
	@$(MAKE) --no-print-directory --jobs 5 lint pytest

test-all: $(NIXL)/.installed inference-servers
	@$(MAKE) --no-print-directory test MARKS=
	@$(MAKE) --no-print-directory test-clients

pytest: services browser .venv/.imported .venv/.started
	"$(BIN)/pytest" --numprocesses $(TEST_PROCESSES) --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

services browser: .venv/.dev
	"$(BIN)/python" -m tests.support.$@

# The real vLLM and Ollama, which only slow tests use. The vLLM plug-in is checked on each version that it takes.
inference-servers: .venv/.dev
	"$(BIN)/python" -m tests.support.services ollama
	"$(BIN)/python" -m tests.support.vllm 0.31.0
	"$(BIN)/python" -m tests.support.vllm 0.32.0

# Compiles the modules that the tests import. Otherwise every test process would compile them all, at the same time.
# A test file that cannot be imported is left for the test run to report.
.venv/.imported: .venv/.dev
	"$(BIN)/pytest" --collect-only > /dev/null || true
	@touch $@

.venv/.models: .venv/.dev
	"$(BIN)/python" -m tests.support.models
	@touch $@

# The service's first start compiles the CPU kernels, which every later start then loads.
.venv/.started: .venv/.models $(wildcard kernels/cpu/*.py)
	"$(BIN)/python" -m tests.support.serving
	@touch $@

# Other people's clients, which need Node.js. They have several environments, because their requirements conflict.
test-clients: services .venv/.models $(CLIENTS)/.installed
	"$(BIN)/pytest" tests/clients $(ARGS)

$(CLIENTS)/.installed: Makefile tests/clients/package.json tests/clients/requirements.txt | .venv/bin/uv
	mkdir -p $(CLIENTS) && cp tests/clients/package.json $(CLIENTS) && npm install --prefix $(CLIENTS)
	for name in venv autobatcher frameworks lm-eval; do $(PYTHON) -m venv --without-pip $(CLIENTS)/$$name; done
	$(INSTALL) --python $(CLIENTS)/venv --requirement tests/clients/requirements.txt
	$(INSTALL) --python $(CLIENTS)/autobatcher autobatcher
	$(INSTALL) --python $(CLIENTS)/frameworks litellm langchain-openai langchain-anthropic "pydantic-ai-slim[openai,anthropic]"
	$(INSTALL) --python $(CLIENTS)/lm-eval "lm-eval[api,hf]"
	@touch $@

# NIXL stays out of .venv, so that every other test runs without it. Its own dependencies would replace torch.
$(NIXL)/.installed: | .venv/bin/uv
	if [ "$$(uname)" = Linux ]; then $(INSTALL) --python .venv --no-deps --target $(NIXL) nixl-cu12==1.5.2; fi
	@mkdir -p $(NIXL) && touch $@

# mypy and import-linter cannot follow an editable install, so they read a folder of links laid out as the wheel is.
lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@mkdir -p $(LINT)/slackwater && for name in $(PACKAGES); do ln -sfn ../../../$$name $(LINT)/slackwater/$$name; done
	cd $(LINT) && nice "$(BIN)/mypy" --config-file ../../pyproject.toml --explicit-package-bases $(PACKAGES:%=-p slackwater.%)
	cd $(LINT) && "$(BIN)/lint-imports" ../../pyproject.toml --no-cache --no-logo

# Pins what is installed now. A local suffix (+cpu) would tie the pin to one build. Keep triton at torch's own pin.
lock: .venv/.dev
	"$(BIN)/pip" freeze --exclude-editable | sed -e 's/+.*//' > constraints.txt

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/bin/uv: | .venv/bin/pip
	"$(BIN)/pip" install --quiet --constraint constraints.txt uv

.venv/.serve: pyproject.toml constraints.txt | .venv/bin/pip
	"$(BIN)/pip" install --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/uv
	$(INSTALL) --python .venv --constraint constraints.txt --editable ".[dev]"
	@touch $@ .venv/.serve

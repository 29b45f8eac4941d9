PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := app cli client core engine kernels migrations protocol store workers
LINT := .tools/lint
CLIENTS := .tools/clients
MARKS := not slow

# Modules are compiled as they are first imported, and the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-all pytest services browser test-clients lint lock

serve: .venv/.serve
	@exec "$(BIN)/slackwater" serve $(ARGS)

# The static checks run beside the tests, in the time that those spend waiting.
test: .venv/.dev
	@$(MAKE) --no-print-directory --jobs 3 lint pytest

test-all:
	@$(MAKE) --no-print-directory test MARKS=

pytest: services browser
	"$(BIN)/pytest" --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "$(MARKS)" $(ARGS)

services browser: .venv/.dev
	"$(BIN)/python" -m tests.support.$@

# Other people's clients, which need Node.js. autobatcher and inspect_ai need different releases of `openai`.
test-clients: services $(CLIENTS)/.installed
	"$(BIN)/pytest" tests/clients $(ARGS)

$(CLIENTS)/.installed: tests/clients/package.json tests/clients/requirements.txt
	mkdir -p $(CLIENTS) && cp tests/clients/package.json $(CLIENTS) && npm install --prefix $(CLIENTS)
	$(PYTHON) -m venv $(CLIENTS)/venv && $(CLIENTS)/venv/bin/pip install --no-compile -r tests/clients/requirements.txt
	$(PYTHON) -m venv $(CLIENTS)/autobatcher && $(CLIENTS)/autobatcher/bin/pip install --no-compile autobatcher
	@touch $@

# mypy and import-linter cannot follow an editable install, so they read a folder of links laid out as the wheel is.
lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@mkdir -p $(LINT)/slackwater && for name in $(PACKAGES); do ln -sfn ../../../$$name $(LINT)/slackwater/$$name; done
	cd $(LINT) && nice "$(BIN)/mypy" --config-file ../../pyproject.toml --explicit-package-bases $(PACKAGES:%=-p slackwater.%)
	cd $(LINT) && "$(BIN)/lint-imports" ../../pyproject.toml --no-cache --no-logo

# Pins what is installed now. A local suffix (+cpu) would tie the pin to one build, and torch pins its own triton.
lock: .venv/.dev
	"$(BIN)/pip" freeze --exclude-editable | sed -e 's/+.*//' -e '/^triton=/d' > constraints.txt

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | .venv/bin/pip
	"$(BIN)/pip" install --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | .venv/bin/pip
	"$(BIN)/pip" install --no-compile --constraint constraints.txt --editable ".[dev]"
	@touch $@ .venv/.serve

PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
PACKAGES := app cli core engine kernels migrations protocol store workers
LINT := .tools/lint

.PHONY: serve test lint lock

serve: .venv/.serve
	@exec "$(BIN)/slackwater" serve $(ARGS)

test: .venv/.dev
	"$(BIN)/python" -m tests.services
	"$(BIN)/python" -m tests.browser
	$(MAKE) --no-print-directory lint
	"$(BIN)/pytest" --numprocesses 2 --dist loadfile $(ARGS)

# mypy and import-linter cannot follow an editable install, so they read a folder of links laid out as the wheel is.
lint: .venv/.dev
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@mkdir -p $(LINT)/slackwater && for name in $(PACKAGES); do ln -sfn ../../../$$name $(LINT)/slackwater/$$name; done
	cd $(LINT) && "$(BIN)/mypy" --config-file ../../pyproject.toml --explicit-package-bases $(PACKAGES:%=-p slackwater.%)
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

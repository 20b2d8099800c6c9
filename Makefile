PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: serve test lint test-agents soak docs

serve: .venv/installed
	$(BIN)/easel serve $(MODEL)

test: lint
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Needs npm. The agents run in a network namespace that has only loopback.
test-agents: .venv/installed-dev
	npm install --prefix .agents --no-fund --no-audit --no-package-lock \
		@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5
	$(PYTHON) -m venv .agents/python
	.agents/python/bin/pip install --quiet --disable-pip-version-check openai-agents==0.28.0
	unshare --map-root-user --net sh -c 'PATH=$$PATH:/usr/sbin ip link set lo up && $(BIN)/pytest tests/agents'

soak: .venv/installed-dev
	$(BIN)/pytest -s tests/soak

docs: .venv/installed
	$(BIN)/easel config > serve_config.yaml
	$(BIN)/easel config --markdown > docs/settings.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
OLDEST_RAY := $(shell sed -n 's/.*"ray\[serve\]>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST_RAY_VENV := .venv/ray-$(OLDEST_RAY)
OPERATING_TESTS := tests/cluster/test_machines.py tests/cluster/test_operating.py
# These test who runs when, which no release of torch changes.
SCHEDULING_TESTS := eviction fairness load overlap page_pool priorities rank_failures scheduler

.PHONY: doctor serve test lint test-cluster test-operating test-oldest-ray test-kernels test-lowest test-agents soak docs

doctor: .venv/installed
	$(BIN)/easel doctor $(MODEL)

serve: .venv/installed
	$(BIN)/easel serve $(MODEL)

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-cluster: .venv/installed-dev
	$(BIN)/pytest tests/cluster --ignore tests/cluster/test_ray_release.py $(OPERATING_TESTS:%=--ignore %)

test-operating: .venv/installed-dev
	$(BIN)/pytest $(OPERATING_TESTS)

# A short tour of what Easel asks of Ray, on the oldest release that pyproject.toml allows.
test-oldest-ray: $(OLDEST_RAY_VENV)/installed
	$(OLDEST_RAY_VENV)/bin/python -c 'import ray; assert ray.__version__ == "$(OLDEST_RAY)"'
	$(OLDEST_RAY_VENV)/bin/python -m pytest tests/cluster/test_ray_release.py \
		tests/cluster/test_batch.py::test_a_run_stops_when_its_engine_dies

# Runs the engine on its kernels, and compiles each for every supported card. It needs no GPU.
test-kernels: .venv/installed-dev
	$(BIN)/pytest -m slow tests/kernels tests/tools
	TRITON_INTERPRET=0 $(BIN)/pytest --numprocesses 2 tests/compile

# The engine on the oldest torch, Triton and transformers that it supports, and without Ray or pydantic.
test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses 2 --dist loadfile -m "not slow" \
		tests/engine tests/kernels tests/tools tests/gpu $(SCHEDULING_TESTS:%=--ignore tests/engine/test_%.py)
	TRITON_INTERPRET=0 .venv-lowest/bin/pytest --numprocesses 2 tests/compile \
		-k "(H100 and fp8) or (4090 and nvfp4 and fits) or (5090 and reach_the_fp4) or adapters or brings"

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

# It has its own Ray and its own commands. A .pth file lends it every other package of .venv.
$(OLDEST_RAY_VENV)/installed: .venv/installed-dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --quiet --disable-pip-version-check --no-deps ray==$(OLDEST_RAY) --editable .
	$(BIN)/python -c 'import site; print(site.getsitepackages()[0])' > $$(echo $(@D)/lib/*/site-packages)/shared.pth
	touch $@

.venv-lowest/installed: requirements-lowest.txt
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install --quiet --disable-pip-version-check --requirement requirements-lowest.txt
	touch $@

# Each target creates .venv and installs what it needs.
PYTHON ?= python3
# The OpenCL runtime for the CPU: `cpu` is Intel's (x86-64, AMD too), `pocl` the open one.
RUNTIME ?= cpu
PROMPT ?= The three primary colours are
BIN := .venv/bin

.PHONY: demo demo-layer test test-all test-floors test-oldest-transformers lint
.PRECIOUS: .venv/has-%

# The prompt goes through the environment, unexpanded, so that it may hold quotes and dollars.
demo: export DEMO_PROMPT = $(value PROMPT)
demo: .venv/has-$(RUNTIME) .venv/has-demo
	$(BIN)/python examples/llama.py --weights u4 --prompt="$$DEMO_PROMPT"

demo-layer: .venv/has-$(RUNTIME) .venv/has-demo
	$(BIN)/python examples/int4_layer.py

# A fixed sample of each test's cases; see tests/conftest.py.
test: .venv/has-$(RUNTIME) .venv/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 $(TESTS)

test-all: .venv/has-$(RUNTIME) .venv/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --all $(TESTS)

# A short part of the tests, on the oldest dependencies that pyproject.toml allows.
FLOORS := build/floors
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) .ci/floors.py > $(FLOORS)/constraints.txt
	$(FLOORS)/bin/python -m pip install --quiet --disable-pip-version-check \
		--constraint $(FLOORS)/constraints.txt --editable ".[$(RUNTIME)]" hypothesis pytest
	$(FLOORS)/bin/python -m pytest -q tests/attrs tests/codegen tests/core \
		tests/primitives/test_one_shot.py tests/primitives/test_signed_zeros.py \
		tests/runtime/test_devices.py tests/runtime/test_pool.py tests/runtime/test_streams.py

# The loading of models, on the oldest transformers that pyproject.toml allows.
OLDEST := build/oldest-transformers
test-oldest-transformers: .venv/has-$(RUNTIME) .venv/has-test
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target $(OLDEST) \
		"transformers==$$(sed -n 's/.*"transformers>=\([0-9.]*\)".*/\1/p' pyproject.toml)"
	PYTHONPATH=$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest -q \
		tests/torch/test_torch_moe_models.py tests/torch/test_torch_transformers.py

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

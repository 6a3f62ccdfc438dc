PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs bench

demo: $(VENV)/.examples
	$(BIN)/python examples/cholera.py

# NumPyro orders its pytrees by hash, so a fixed seed lets the compilation cache hit.
# Each example is a process of its own, which would otherwise compile dynx's source again.
test: $(VENV)/.test $(VENV)/.docs
	$(MAKE) -j2 lint docs
	$(BIN)/python -m compileall -q dynx
	PYTHONHASHSEED=0 $(BIN)/pytest -n auto --dist worksteal

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.%
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

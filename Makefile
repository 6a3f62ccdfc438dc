PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# pip would take a minute to byte-compile every module. Python compiles and keeps the few that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest test-long lint docs bench

demo: $(VENV)/.examples
	$(BIN)/python examples/cholera.py

test: $(VENV)/.test $(VENV)/.docs
	$(MAKE) -j2 lint docs pytest

# NumPyro orders its pytrees by hash, so a fixed seed lets the compilation cache hit.
pytest: $(VENV)/.test
	PYTHONHASHSEED=0 $(BIN)/pytest -n auto --dist worksteal

test-long: $(VENV)/.test
	$(BIN)/pytest -n auto -m long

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
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@

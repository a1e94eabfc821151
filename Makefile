PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo programs test lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/bptt demo

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Those that the tests run and this machine lacks. It needs no root.
programs: $(INSTALLED)
	$(BIN)/python -m tests.support.programs

test: lint programs
	$(BIN)/pytest --numprocesses 2 --dist loadfile -ra $(PYTEST_FLAGS)

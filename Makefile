PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: install demo programs kernels test lint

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

# Compiled once, or each test process would compile them at the same time.
kernels: $(INSTALLED)
	$(BIN)/python -c "from bptt_engine import engine; engine.warm_up()"
	$(BIN)/python -c "from bptt_engine.forecasting import reading; reading.warm_up()"
	$(BIN)/python -c "from bptt_engine.tables import columns; columns.warm_up()"

test: $(INSTALLED)
	$(MAKE) --jobs 2 --output-sync kernels lint programs
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -ra $(PYTEST_FLAGS)

PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test interop lint bench chaos compile

demo: .venv/.installed compile
	@exec $(BIN)/trunkline demo

test: .venv/.installed-dev compile
	$(BIN)/python -m pytest -n 4 --dist loadfile

interop: .venv/.installed-dev compile
	$(BIN)/python -m pytest -m interop

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.installed-dev compile
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/.installed-dev compile
	$(BIN)/python -m tests.chaos $(ARGS)

# As pip does for a wheel. Where PYTHONDONTWRITEBYTECODE is set, every process would do it again.
compile: | $(BIN)/python
	@$(BIN)/python -m compileall -q trunkline actors services

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Trunkline needs Python 3.11 or later; try: make PYTHON=python3.13")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/.installed

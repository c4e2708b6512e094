PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo demo-real test test-quick lint docs

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/python scripts/demo.py $(ARGS)

demo-real: setup
	$(BIN)/python scripts/demo_real.py $(ARGS)

test: setup
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

test-quick: setup
	$(BIN)/python -m pytest -m 'not training' $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: setup
	$(BIN)/python scripts/settings_page.py > docs/settings.md

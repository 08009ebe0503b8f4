PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install install-dev test test-all test-container lint bench stress clean

run: install
	@exec $(BIN)/simonlm serve $(if $(MODEL),"$(MODEL)") $(ARGS)

install:
	@$(PYTHON) scripts/install.py

install-dev:
	@$(PYTHON) scripts/install.py --dev

test: install-dev
	$(BIN)/pytest -m "not heavy and not container" $(ARGS)

test-all: install-dev
	$(BIN)/pytest -m "not container" $(ARGS)

test-container: install-dev
	$(BIN)/pytest -m container $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-dev
	$(BIN)/python -m bench $(ARGS)

stress: install-dev
	$(BIN)/python -m bench.stress $(ARGS)

clean:
	rm -rf .venv
	@$(PYTHON) scripts/install.py --forget-builds

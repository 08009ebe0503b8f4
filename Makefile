BIN := .venv/bin
INSTALL = python=$$(sh scripts/find-python.sh "$(PYTHON)") && "$$python" -m scripts.install
SERVE_ARGS = $(if $(MODEL),"$(MODEL)") $(ARGS)

.PHONY: run install install-dev link update test test-all test-container test-gpu lint bench stress \
	constraints clean

run:
	@$(INSTALL) --prefetch $(SERVE_ARGS)
	@exec $(BIN)/simonlm serve $(SERVE_ARGS)

install:
	@$(INSTALL)

install-dev:
	@$(INSTALL) --dev

link:
	@$(INSTALL) --link

update:
	git pull --ff-only
	@$(MAKE) --no-print-directory install
	@$(BIN)/simonlm service restart --if-running

test: install-dev
	$(BIN)/pytest -m "not heavy and not container" $(ARGS)

test-all: install-dev
	$(BIN)/pytest -m "not container" $(ARGS)

test-container: install-dev
	$(BIN)/pytest -m container $(ARGS)

test-gpu: install-dev
	$(BIN)/python -m scripts.install.check --gpu
	$(BIN)/pytest --gpu tests/offload/test_real_gpu.py $$(cat tests/gpu_tests.txt) $(ARGS)
	$(BIN)/python -m bench --gpu

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install-dev
	$(BIN)/python -m bench $(ARGS)

stress: install-dev
	$(BIN)/python -m bench.stress $(ARGS)

constraints: install
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate -o constraints.txt $(or $(ARGS),--upgrade)

clean:
	rm -rf .venv
	@$(INSTALL) --forget-builds

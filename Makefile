PYTHON ?= python3
BIN := .venv/bin
# Most tests spend their time starting processes, on one core.
SIDE_BY_SIDE := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile
# These need every core: the one, because a product's bits depend on its threads, and the other for speed.
INVARIANCE := tests/kernels/test_invariance.py
QUICK_START := tests/integration/test_quickstart.py
GSM8K := https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data

.PHONY: quickstart test lint test-integration test-environments test-long fuzz soak gsm8k-data

quickstart: .venv/installed
	$(BIN)/milepost train examples/quickstart.toml

test: lint
	$(SIDE_BY_SIDE) --ignore $(INVARIANCE)
	$(BIN)/pytest -q $(INVARIANCE)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-integration: .venv/installed-dev
	$(BIN)/pytest -q -m integration $(QUICK_START)
	$(SIDE_BY_SIDE) -m 'integration and not long' --ignore $(QUICK_START)

test-environments: .venv/installed-dev
	tests/environments/run

test-long: .venv/installed-dev
	$(BIN)/pytest -q -s -m 'long and not environment'
	LONG=1 tests/environments/run sglang
	LONG=1 tests/environments/run ray
	tests/environments/run megatron

# `make fuzz SEED=7 COUNT=100000` chooses the inputs, and how many each test gets. Unless given, they are new.
SEED ?= $(shell date +%s)
COUNT ?= 10000
fuzz: .venv/installed-dev
	FUZZ_SEED=$(SEED) FUZZ_COUNT=$(COUNT) OMP_NUM_THREADS=1 $(BIN)/pytest -q -s tests/fuzz

soak: .venv/installed-dev
	$(BIN)/pytest -q -s -m long tests/soak

gsm8k-data:
	curl --fail --create-dirs --output-dir examples/gsm8k --remote-name-all $(GSM8K)/train.jsonl $(GSM8K)/test.jsonl

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

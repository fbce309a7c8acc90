# Each target sets up what it needs in .venv, from nothing but python3.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := fastapi,http,otel,parquet,progress,s3
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
FILES ?=
ARGS ?=

.PHONY: demo test test-all lint bench reference

demo: $(VENV)/.base
	@$(BIN)/python docs/examples/word_count.py $(FILES)

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 $(ARGS)

# Also needs Java 17 or later and Chromium on the PATH.
test-all: test $(VENV)/.peers
	$(BIN)/pytest -q -m heavy $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.peers
	$(BIN)/python -m benchmarks $(ARGS)

reference: $(VENV)/.test
	$(BIN)/python docs/make_reference.py

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.test: $(VENV)/.base
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable ".[$(EXTRAS)]" --group test
	@touch $@

$(VENV)/.lint: $(VENV)/.test
	$(INSTALL) --editable ".[ray]" --group lint
	@touch $@

$(VENV)/.peers: $(VENV)/.test
	$(INSTALL) --editable ".[ray]" --group lint --group peers
	@touch $@

# Each target sets up what it needs in .venv, from nothing but python3.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)-lowest
EXTRAS := fastapi,http,otel,progress,s3
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# pip backtracks through boto3's releases for many minutes to fit s3fs, and uv does not.
UV_INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
FILES ?=
ARGS ?=

.PHONY: demo test test-all test-lowest lint bench reference

demo: $(VENV)/.base
	@$(BIN)/python docs/examples/word_count.py $(FILES)

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 $(ARGS)

# Also needs Java 17 or later, Chromium, nginx, PostgreSQL's server, and `unshare` with user namespaces.
test-all: test $(VENV)/.peers
	$(BIN)/pytest -q -m heavy $(ARGS)

# Pins each dependency to its floor in pyproject.toml. Some of those have no wheels past Python 3.12.
test-lowest: $(VENV)/.base
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(PYTHON) $(LOWEST)
	grep -oE '[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/>=/==/' > $(LOWEST)/floors.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/floors.txt \
		--editable ".[$(EXTRAS)]" --group test
	$(LOWEST)/bin/pytest -q -n 2 $(ARGS)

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
	$(INSTALL) uv
	$(UV_INSTALL) --editable ".[$(EXTRAS)]" --group test
	@touch $@

$(VENV)/.lint: $(VENV)/.test
	$(UV_INSTALL) --editable ".[ray]" --group lint
	@touch $@

$(VENV)/.peers: $(VENV)/.test
	$(UV_INSTALL) --editable ".[ray]" --group lint --group peers
	@touch $@

# Each target creates .venv if it has to. After `. .venv/bin/activate`, plain dvc and guidecap commands work.
VERSION := $(shell cat .python-version)
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS := .venv/installed-tools
# uv installs several times faster than pip, but ignores pip's configuration: `make INSTALL="pip install"`.
INSTALL ?= uv pip install --python $(BIN)/python

CHECK_VERSION := import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")
# The interpreters to try, in order. `make PYTHON=/path/to/python` names one.
PYTHON ?= python$(VERSION) python3 "$$(uv python find $(VERSION) 2>/dev/null)"
MISSING_PYTHON := guidecap needs Python $(VERSION). Install it with `uv python install $(VERSION)` or from python.org, or run make PYTHON=/path/to/python$(VERSION)

.PHONY: repro test test-all lint bench install

repro: $(INSTALLED)
	@$(BIN)/python -m guidecap.projects.preflight
	PATH="$$(cd $(BIN) && pwd):$$PATH" dvc repro

test: $(TOOLS)
	$(BIN)/pytest -m "not slow"

test-all: $(TOOLS)
	$(BIN)/pytest

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/$(INSTALL) --quiet -c constraints.txt -e ".[bench]"
	PATH="$$(cd $(BIN) && pwd):$$PATH" python -m benchmarks $(ARGS)

install: $(INSTALLED)

# The first command keeps a .venv that has pip and the required Python, and replaces any other.
$(INSTALLED): pyproject.toml constraints.txt .python-version
	@$(BIN)/python -c 'import pip; $(CHECK_VERSION)' 2>/dev/null && exit; \
	for python in $(PYTHON); do \
	  "$$python" -c '$(CHECK_VERSION)' 2>/dev/null && exec "$$python" -m venv --clear .venv; \
	done; \
	echo '$(MISSING_PYTHON)' >&2; exit 1
	$(BIN)/python -m pip install --quiet -c constraints.txt uv
	$(BIN)/$(INSTALL) -c constraints.txt -e ".[server]"
	touch $@

$(TOOLS): $(INSTALLED)
	$(BIN)/$(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@

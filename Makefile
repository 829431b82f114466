# Each target sets up what it needs in .venv, from nothing but Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-slow test-hosts lint docs

demo: .venv/.base
	$(BIN)/tilewise ccsd examples/molecules/h2o_ccpvdz.fcidump.gz --triples

test: .venv/.test
	$(PYTEST) -m "not slow"

test-slow: .venv/.test
	$(PYTEST) -m slow

# Every test that starts ranks, with those ranks on two hosts that only TCP joins.
test-hosts: .venv/.test
	$(BIN)/python tests/hosts.py $(BIN)/pytest -q tests/comm/across_hosts.py $$(grep -rl --include='test_*.py' --exclude=test_scalapack.py '^from support.ranks' tests)
	MPIR_CVAR_CH4_NETMOD=ofi $(BIN)/python tests/hosts.py $(BIN)/pytest -q tests/linalg/test_scalapack.py

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site in site/. A broken link or a page left out of the menu is an error.
docs: .venv/.docs
	$(BIN)/mkdocs build

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("tilewise needs Python 3.11 or later; name one with make PYTHON=...")'
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/.%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@

# Each target sets up what it needs. Python 3.11 and make are all that must be there.
PYTHON ?= python3.11
CACHE ?= $(HOME)/.cache/rollout-router
export SGLANG_DIR ?= $(CACHE)/sglang
export CLIENTS_DIR ?= $(CACHE)/clients
export TASK_APP_DIR ?= $(CACHE)/task-app
export SERVERS_DIR ?= $(CACHE)/servers

BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 8
ON_POSTGRES := tests/sessions/test_store.py tests/router/training tests/router/dashboard \
	$(addprefix tests/router/test_,$(addsuffix .py,sessions history retries fleet durability processes))

.PHONY: run test test-all lint bench

run: .venv/installed
	$(BIN)/rollout-router serve $(ARGS)

test: .venv/installed-dev
	$(PYTEST) --ignore tests/real $(ARGS)

test-all: test $(SGLANG_DIR)/installed $(CLIENTS_DIR)/installed $(TASK_APP_DIR)/installed $(SERVERS_DIR)/installed
	scripts/install-browser
	$(BIN)/pytest -q tests/real $(ARGS)
	TEST_DATABASE=postgresql $(PYTEST) $(ON_POSTGRES) $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.run $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[local,examples]'
	touch $@

.venv/installed-dev: .venv/installed tests/requirements-no-deps.txt
	$(INSTALL) --quiet --editable '.[local,examples,postgres,parquet,dev]'
	$(INSTALL) --quiet --no-deps --requirement tests/requirements-no-deps.txt
	touch $@

# What is in the cache outlives a checkout, so it is compared with its recipe by content and not by date.
$(SGLANG_DIR)/installed: scripts/sglang-cpu
	cmp -s $< $@ || PYTHON=$(PYTHON) scripts/sglang-cpu install $(@D)
	cp $< $@

$(CLIENTS_DIR)/installed: tests/real/clients/requirements.txt
	cmp -s $< $@ || { $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet --requirement $<; }
	cp $< $@

$(TASK_APP_DIR)/installed: tests/real/task_app_requirements.txt
	cmp -s $< $@ || { $(PYTHON) -m venv $(@D) && $(@D)/bin/pip install --quiet --no-deps --requirement $<; }
	cp $< $@

$(SERVERS_DIR)/installed: scripts/install-servers
	cmp -s $< $@ || scripts/install-servers $(@D)
	cp $< $@

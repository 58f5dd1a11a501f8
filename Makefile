PYTHON ?= python3
BIN := .venv/bin
# The benchmarks' data: a folder with the sets that docs/performance.md names.
DATA ?= data
FAULTS ?= 300
SEED ?= 0
MODE ?= sync
COPIES ?= 1
# One more than CI has cores, since many tests wait for a time-out.
WORKERS ?= 3
AS_ROOT = $$(test "$$(id -u)" = 0 || echo sudo)

.PHONY: install redis browser run test test-gpu lint format bench chaos chaos-hosts constraints clean

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Paceline needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo 'Installing torch and the other dependencies, which takes a few minutes …'
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Paceline finds a server, or installs conda-forge's. Failing that, the system's package manager has one.
redis: install
	@test -n "$$PACELINE_REDIS_URL" -a "$(MAKECMDGOALS)" = run || $(BIN)/python -m paceline.launch.redis_binary >/dev/null || { \
	  if command -v brew >/dev/null; then brew install redis; \
	  elif command -v apt-get >/dev/null; then \
	    $(AS_ROOT) apt-get update -qq && $(AS_ROOT) apt-get install -qq -y redis-server; \
	  fi; \
	  $(BIN)/python -m paceline.launch.redis_binary >/dev/null; }

# The dashboard's tests drive a real browser.
browser:
	@command -v chromium >/dev/null || { \
	  $(AS_ROOT) apt-get update -qq && \
	  $(AS_ROOT) env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends chromium >/dev/null; }

run: redis
	$(BIN)/paceline demo

test: redis
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

# Every check that needs a GPU. It fails where there is none.
test-gpu: redis
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "torch finds no GPU")'
	HF_HUB_OFFLINE=1 $(BIN)/pytest --numprocesses 3 -k 'gpu or cuda' tests/gpu tests/system/test_modes.py tests/trainer tests/recipes/test_placement.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: redis
	$(BIN)/python -m tests.benchmarks --data $(DATA) $(ONLY)

chaos: redis
	$(BIN)/python -m tests.chaos --copies $(COPIES) --faults $(FAULTS) --seed $(SEED) --mode $(MODE) $(if $(MINUTES),--minutes $(MINUTES))

# One network namespace for each host, with partitions. It needs root, and iproute2.
chaos-hosts: redis
	$(BIN)/python -m tests.chaos --hosts --faults $(FAULTS) --seed $(SEED) --mode $(MODE) $(if $(MINUTES),--minutes $(MINUTES))

# Pins what .venv holds now.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

-include deploy/deploy.mk

clean:
	rm -rf .venv dist

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SLICE := .ci/slice.txt
PROGRESS := .pytest_cache/test-all.txt
LONG_MODEL := MAYFLY_MODEL_EXAMPLES=500
QUICK_SUITES := tests/unit/ tests/integration/ tests/e2e/
SUITES := $(QUICK_SUITES) $(filter-out $(QUICK_SUITES) tests/real_cloud/,$(sort $(dir $(wildcard tests/*/test_*.py))))

.PHONY: demo ui test test-unit test-slice test-all test-integration test-e2e test-team test-targets test-recovery test-upgrade test-frameworks test-faults test-cloud test-install lint setup emulators bench bench-speed bench-losses bench-team bench-recovery bench-storage requirements check-python check-machine
.NOTPARALLEL:

demo: check-machine $(INSTALLED)
	$(BIN)/mayfly run demo

ui: setup
	$(BIN)/mayfly ui

setup: $(INSTALLED)
	$(BIN)/mayfly setup

emulators: $(INSTALLED)
	$(BIN)/python -m tests.standins.emulators

test: setup emulators
	$(BIN)/pytest -m "not thorough" $(QUICK_SUITES)

test-unit: $(INSTALLED)
	$(BIN)/pytest -m "not thorough" tests/unit

# Here and in test-all each suite gets a process, so that its Airflow does not idle beside the next one's.
test-slice: setup emulators
	@failed=; for suite in $$(grep -o '^tests/[^/]*' $(SLICE) | uniq); do \
		grep "^$$suite/" $(SLICE) | tr '\n' '\0' | xargs -0 $(BIN)/pytest || failed="$$failed $$suite"; \
	done; \
	[ -z "$$failed" ] || { echo "Failed in:$$failed" >&2; exit 1; }

# Goes on where it was stopped, unless the code has changed since. KEEP=1 goes on even then.
test-all: lint setup emulators
	@failed=; for suite in $(SUITES); do \
		$(LONG_MODEL) $(BIN)/pytest -p tests.progress --progress=$(PROGRESS) $(if $(KEEP),--keep-progress) $$suite; \
		case $$? in 0) ;; 1) failed="$$failed $$suite";; *) exit 1;; esac; \
	done; \
	[ -z "$$failed" ] || { echo "Failed in:$$failed. Another \`make test-all\` tries those tests again." >&2; exit 1; }
	@rm $(PROGRESS)

test-e2e: setup emulators
	$(BIN)/pytest tests/e2e tests/integration/test_local_cluster.py

test-team: setup emulators
	$(BIN)/pytest tests/team tests/integration/test_alerts_arrive.py

test-integration test-targets test-recovery test-upgrade: test-%: setup emulators
	$(BIN)/pytest tests/$*

test-frameworks: setup
	$(BIN)/python -m tests.frameworks.libraries
	$(BIN)/pytest tests/frameworks

test-faults: setup emulators
	$(LONG_MODEL) $(BIN)/pytest tests/unit/test_reaper_model.py tests/faults

# Spends money. JOB is a job file whose storage and placements are yours.
test-cloud: $(INSTALLED)
	$(BIN)/pytest --confcutdir=tests/real_cloud tests/real_cloud -s --job="$(JOB)"

# Builds the package, installs it outside the checkout and runs the demo there. Needs a package registry.
test-install: setup
	$(BIN)/pytest tests/install

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: bench-speed bench-losses bench-team bench-recovery bench-storage

bench-speed: setup
	$(BIN)/python -m benchmarks.idle
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.parsing
	$(BIN)/python -m benchmarks.gangs
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.sweep

bench-losses: setup
	$(BIN)/python -m benchmarks.losses

bench-team: setup
	$(BIN)/python -m benchmarks.team

bench-recovery: setup
	$(BIN)/python -m benchmarks.node_loss
	$(BIN)/python -m benchmarks.recovery

# GIB is the size of the large file, and takes three times as much disk.
bench-storage: setup emulators
	$(BIN)/python -m benchmarks.large_files $(GIB)
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.logs

check-python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Mayfly needs Python 3.11 or newer. Name one with: make PYTHON=python3.12" >&2; exit 1; }

check-machine: check-python
	@PYTHONPATH=plugins $(PYTHON) -S -m mayfly.targets.local.machine

$(INSTALLED): requirements.txt pyproject.toml | check-python
	@$(PYTHON) -m venv .venv || \
		{ echo "This Python cannot make a virtual environment. On Debian and Ubuntu, install python3-venv." >&2; exit 1; }
	@echo "Installing the Python packages into .venv (2 GB and a few minutes, once)"
	$(BIN)/python -m pip install --quiet --compile --requirement requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q plugins
	@touch $@

# Pins the newest versions that pyproject.toml allows. Needs uv.
requirements:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
		--custom-compile-command "make requirements" --output-file requirements.txt --quiet

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SLICE := .ci/slice.txt
OLDEST_SLICE := tests/oldest/slice.txt
AIRFLOWS := $(patsubst tests/oldest/airflow-%.txt,%,$(sort $(wildcard tests/oldest/airflow-*.txt)))
OLDEST_VENVS := $(AIRFLOWS:%=.venv-oldest/%/.installed)
PROGRESS := .pytest_cache/test-all.txt
LONG_MODEL := MAYFLY_MODEL_EXAMPLES=500
TIERS := unit integration e2e
LONG_SUITES := faults frameworks install recovery targets team upgrade
TUTORIAL := tests/system/test_tutorial.py
# What test-all runs before the oldest versions. To run a part: make test-all SUITES="unit team" AIRFLOWS=
SUITES := $(TIERS) $(TUTORIAL) $(LONG_SUITES)

# Pytest's arguments for the suite $(1), which is a file, a long suite, or what no long suite has of a tier.
outside_long_suites = $(foreach long,$(LONG_SUITES),and not $(long))
tests_of = $(if $(filter %.py,$(1)),$(1),-m "$(1)$(if $(filter $(1),$(TIERS)), $(outside_long_suites))" --ignore=$(TUTORIAL))

# Runs the pytest command $(1) on the suites $(2). Here and in a slice each suite gets a process, so that its Airflow
# does not idle beside the next one's. A failed test lets the others run, and an interruption does not.
run_suites = $(foreach suite,$(2),$(1) $(call tests_of,$(suite)); \
	case $$? in (0) ;; (1) failed="$$failed $(suite)";; (*) exit 1;; esac;)
# Runs the pytest command $(1) on the ids in the file $(2).
run_slice = for suite in $$(sed -n 's/^\[\(.*\)]$$/\1/p' $(2)); do \
	sed -n "/^\[$$suite]/,/^\[/p" $(2) | grep '^tests/' | tr '\n' '\0' | xargs -0 $(1) || failed="$$failed $$suite$(3)"; \
done
run_oldest = for airflow in $(AIRFLOWS); do \
	$(call run_slice,.venv-oldest/$$airflow/bin/pytest $(1),$(OLDEST_SLICE), on Airflow $$airflow); \
done
resuming = -p tests.progress --progress=$(PROGRESS)$(1) $(if $(KEEP),--keep-progress)
report_failures = [ -z "$$failed" ] || { echo "Failed in:$$failed$(1)" >&2; exit 1; }

.PHONY: demo ui test test-unit test-slice test-all test-integration test-e2e test-team test-targets test-recovery test-upgrade test-frameworks test-faults test-cloud test-gpu test-install test-oldest lint schema fault-page setup emulators setup-oldest bench bench-speed bench-steps bench-telemetry bench-losses bench-team bench-recovery bench-storage requirements check-python check-machine
.NOTPARALLEL:

demo: check-machine $(INSTALLED)
	$(BIN)/mayfly run demo

ui: setup
	$(BIN)/mayfly ui

setup: $(INSTALLED)
	$(BIN)/mayfly setup

emulators: $(INSTALLED)
	$(BIN)/python -m tests.standins.emulators

setup-oldest: $(OLDEST_VENVS)
	$(<D)/bin/mayfly setup
	$(<D)/bin/python -m tests.standins.emulators

test: setup emulators
	$(BIN)/pytest -m "not slow"

test-unit: $(INSTALLED)
	$(BIN)/pytest -m "unit and not slow"

test-slice: setup emulators
	@failed=; $(call run_slice,$(BIN)/pytest,$(SLICE)); $(call report_failures)

# The demo and the Airflow tests on each set of versions in tests/oldest/. AIRFLOWS=3.3.1 picks one.
test-oldest: setup-oldest
	@failed=; $(call run_oldest); $(call report_failures)

# Goes on where it was stopped, unless the code has changed since. KEEP=1 goes on even then.
test-all: lint setup emulators $(if $(AIRFLOWS),setup-oldest)
	@failed=; $(call run_suites,$(LONG_MODEL) $(BIN)/pytest $(call resuming),$(SUITES)) \
	$(call run_oldest,$(call resuming,.$$airflow)); \
	$(call report_failures,. Another \`make test-all\` tries those tests again.)
	@rm -f $(PROGRESS)*

test-e2e: setup emulators
	@failed=; $(call run_suites,$(BIN)/pytest,tests/targets/test_local_cluster.py e2e) $(call report_failures)

test-team: setup emulators
	@failed=; $(call run_suites,$(BIN)/pytest,tests/alerts/test_alerts_arrive.py team) $(call report_failures)

test-integration test-targets test-recovery test-upgrade: test-%: setup emulators
	$(BIN)/pytest $(call tests_of,$*)

test-frameworks: setup
	$(BIN)/python -m tests.system.frameworks.libraries
	$(BIN)/pytest -m frameworks

test-faults: setup emulators
	@failed=; $(call run_suites,$(LONG_MODEL) $(BIN)/pytest,tests/reaper/test_reaper_model.py faults) $(call report_failures)

# Spends money. JOB is a job file whose storage and placements are yours.
test-cloud: $(INSTALLED)
	$(BIN)/pytest --confcutdir=tests/system/real_cloud tests/system/real_cloud -s --job="$(JOB)"

# Needs an NVIDIA GPU on this machine.
test-gpu: setup
	CUDA_PYTHON="$(CUDA_PYTHON)" $(BIN)/pytest tests/system/real_gpu

# Builds the package, installs it outside the checkout and runs the demo there. Needs a package registry.
test-install: setup
	$(BIN)/pytest -m install

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Each of these two rewrites a generated file. A unit test fails while one is out of date.
schema: $(INSTALLED)
	text=$$($(BIN)/mayfly schema) && printf '%s\n' "$$text" > include/job.schema.json

fault-page: $(INSTALLED)
	$(BIN)/python -m tests.support.faults.page

bench: bench-speed bench-steps bench-telemetry bench-losses bench-team bench-recovery bench-storage

bench-speed: setup
	$(BIN)/python -m benchmarks.idle
	$(BIN)/python -m benchmarks.start
	$(BIN)/python -m benchmarks.parsing
	$(BIN)/python -m benchmarks.groups
	$(BIN)/python -m benchmarks.gangs
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.sweep

bench-steps: setup
	$(BIN)/python -m benchmarks.steps

bench-telemetry: setup
	$(BIN)/python -m benchmarks.telemetry

bench-losses: setup
	$(BIN)/python -m benchmarks.losses

bench-team: setup
	$(BIN)/python -m benchmarks.month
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

# Under constraints, as into a team's Airflow, so that pip checks Mayfly's own bounds against them.
.venv-oldest/%/.installed: tests/oldest/airflow-%.txt pyproject.toml | check-python
	$(PYTHON) -m venv $(@D)
	@echo "Installing Airflow $* into $(@D) (2 GB and a few minutes, once)"
	$(@D)/bin/python -m pip install --quiet --constraint $< --editable '.[dev]'
	@touch $@

# Keeps each pin that pyproject.toml still allows, and takes the newest version otherwise. Needs uv.
requirements:
	for pins in requirements.txt tests/oldest/airflow-*.txt; do \
		uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-annotate \
			--custom-compile-command "make requirements" --output-file $$pins --quiet || exit 1; \
	done

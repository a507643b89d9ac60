# Each target creates .venv and installs what it needs. Pass options as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(abspath $(VENV)-oldest)
KERNEL_TESTS := tests/ops tests/features tests/tasks tests/properties tests/model/test_damaged_tasks.py \
	tests/explain/test_shap_values.py

.PHONY: demo test test-bounds test-oldest lint format check-install bench bench-accuracy clean

demo: $(VENV)/has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/has-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

# The kernels again, with every index checked.
test-bounds: $(VENV)/has-test
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest $(KERNEL_TESTS)

# The tests, on the oldest version that pyproject.toml allows of each dependency. Needs Python 3.11.
test-oldest:
	mkdir -p $(OLDEST)
	grep -oE '"[a-z][^" ]*>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' \
		| grep -v setuptools > $(OLDEST)/pins.txt
	PIP_CONSTRAINT=$(OLDEST)/pins.txt NUMBA_CACHE_DIR=$(OLDEST)/kernels $(MAKE) test VENV=$(OLDEST)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

check-install: $(VENV)/has-dev
	.ci/check-install $(BIN)/python

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-accuracy: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy $(or $(ARGS),--holdout)

clean:
	rm -rf $(VENV) $(OLDEST) build dist gbtrees.egg-info

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gbtrees needs Python 3.11 or newer. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The marker file of one extra of pyproject.toml.
$(VENV)/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

.PRECIOUS: $(BIN)/pip

# Each target creates .venv and installs what it needs. Pass options as ARGS="...".
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(abspath $(VENV)-oldest)
NEWEST := $(abspath $(VENV)-newest)
NEWEST_PYTHON ?= python3.15
KERNEL_TESTS := tests/ops tests/features tests/tasks tests/properties tests/model/test_damaged_tasks.py \
	tests/explain/test_shap_values.py

QUICK_TESTS := tests/ops tests/features tests/tasks tests/training tests/model/test_round_trips.py
KERNEL_SOURCES := $(shell find gbtrees/ops -name '*.py' -o -name '*.[ch]') \
	$(shell grep -rl --include='*.py' '^@kernel' gbtrees)

# Every install here shares one set of compiled kernels, and Python keeps its bytecode.
export GBTREES_BUILD_CACHE := $(abspath build/kernels)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-bounds test-oldest test-newest test-arm test-postgres docs lint \
	format check-install check-fallback bench bench-accuracy headline clean

demo: $(VENV)/has-demo
	$(BIN)/python -m benchmarks.demo

test: $(VENV)/has-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-quick: $(VENV)/has-test
	$(MAKE) test ARGS="$(QUICK_TESTS) $(ARGS)"

# The exports again, in PostgreSQL too. With SUITE=FOLDER, also default models of all its tables.
test-postgres: $(VENV)/has-test
	GBTREES_TEST_SUITE=$(SUITE) .ci/with-postgres $(BIN)/python -m pytest \
		tests/interop/test_source_exports.py tests/model/test_every_route.py -k "source_exports or sql" $(ARGS)

# The kernels again, with every index checked.
test-bounds: $(VENV)/has-test
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest $(KERNEL_TESTS)

# The tests, on the oldest version that pyproject.toml allows of each dependency. Needs Python 3.11.
test-oldest:
	mkdir -p $(OLDEST)
	sed '1,/^\[project\]/d' pyproject.toml | grep -oE '"[a-z][^" ]*>=[0-9.]+' | sed -E 's/"|\[.*\]//g; s/>=/==/' \
		> $(OLDEST)/pins.txt
	PIP_CONSTRAINT=$(OLDEST)/pins.txt NUMBA_CACHE_DIR=$(OLDEST)/kernels $(MAKE) test VENV=$(OLDEST)

# The tests, on the newest Python that Numba supports and the newest version of each dependency.
# XGBoost's build for CPUs lags behind its full one, which needs none of its GPU libraries here.
test-newest:
	rm -rf $(NEWEST)
	$(MAKE) $(NEWEST)/has-test VENV=$(NEWEST) PYTHON=$(NEWEST_PYTHON)
	$(NEWEST)/bin/pip uninstall --quiet --yes xgboost-cpu
	$(NEWEST)/bin/pip install --quiet --no-deps xgboost
	$(MAKE) test VENV=$(NEWEST)

# The kernels' tests on an emulated Arm processor. Needs Debian.
test-arm: $(VENV)/has-test
	.ci/check-arm $(BIN)/python

docs: $(VENV)/has-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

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

# A wheel that is built without its kernels still installs and fits.
check-fallback: $(VENV)/has-dev
	.ci/check-fallback $(BIN)/python

bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-accuracy: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy $(or $(ARGS),--holdout)

# The README's figures.
headline: $(VENV)/has-bench
	$(BIN)/python -m benchmarks.accuracy --holdout --seeds 0 --best --tuned \
		--run catboost lightgbm xgboost --chart docs/accuracy.png
	$(BIN)/python -m benchmarks.speed --only shapes --libraries bonsai hessboost gbtrees
	$(BIN)/python -m benchmarks.speed --only predict --libraries catboost gbtrees --repeats 2

clean:
	rm -rf $(VENV) $(OLDEST) $(NEWEST) build dist wheelhouse site gbtrees.egg-info gbtrees/ops/runtime/_shipped.*

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gbtrees needs Python 3.11 or newer. Name one with: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# The marker file of one extra of pyproject.toml. Installing compiles the kernels that have changed.
$(VENV)/has-%: pyproject.toml $(KERNEL_SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@

.PRECIOUS: $(BIN)/pip

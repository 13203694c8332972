# Any python3 works: it only bootstraps uv, which finds or downloads the version in .python-version.
PYTHON ?= python3
UV := build/uv/bin/uv
BIN := .venv/bin
# Bytecode is compiled at install time, so that the first run's budget is not spent on it.
INSTALL := $(UV) pip install --quiet --compile-bytecode
PYTEST_OPTIONS := -n 2 --dist worksteal
# Two test processes share the cores, so further BLAS threads would only spin.
test test-slow test-newest: export OPENBLAS_NUM_THREADS := 1

.PHONY: run install test test-slow test-newest lint pins

run: .venv/run.stamp
	$(BIN)/fbeta-tuner tune examples/sample.yaml

# Installs the command outside the checkout, for example: make install EXTRAS=export,pretrained
EXTRAS ?= sample
install: | $(UV)
	$(UV) tool install --python $$(cat .python-version) --compile-bytecode \
		--reinstall-package fbeta-tuner ".[$(EXTRAS)]"

test: .venv/dev.stamp
	$(BIN)/pytest $(PYTEST_OPTIONS) -m "not slow"

test-slow: .venv/dev.stamp
	$(BIN)/pytest $(PYTEST_OPTIONS) -m slow

# The newest versions that pyproject.toml allows, without constraints.txt.
test-newest: | $(UV)
	$(UV) venv --quiet --clear build/newest
	$(INSTALL) --python build/newest -e ".[test,pretrained]"
	build/newest/bin/pytest $(PYTEST_OPTIONS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pins: | $(UV)
	$(UV) pip compile pyproject.toml --extra dev --universal --upgrade --no-header --no-annotate \
		--quiet -o constraints.txt

$(UV):
	$(PYTHON) -m venv build/uv
	build/uv/bin/python -m pip install --quiet uv

.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear .venv

.venv/run.stamp: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv -c constraints.txt -e ".[sample]"
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt .venv/pyvenv.cfg | $(UV)
	$(INSTALL) --python .venv -c constraints.txt -e ".[dev]"
	touch $@ .venv/run.stamp

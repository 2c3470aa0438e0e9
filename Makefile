# Each target installs what it needs into a virtual environment in this folder.

PYTHON ?= python3
VENV ?= .venv
# timm needs torchvision, which brings its own release of torch, so it gets an environment to itself.
TIMM_VENV ?= .venv-timm
# So does MLServer, which holds its own dependencies at old releases.
MLSERVER_VENV := .venv-mlserver
LOWEST_VENV ?= .venv-lowest
# Processes that share the tests. With 0, they run in one, as a debugger needs.
JOBS ?= 2

# The tests start many interpreters, each of which would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
INSTALL := -m pip install --quiet --no-compile --disable-pip-version-check

.PHONY: help demo test test-timm test-lowest lint format clean

help:
	@echo "make demo         train a small model, guard it, attack it, and show what was caught"
	@echo "make test         run the tests; pass options as ARGS='-k guard'"
	@echo "make test-timm    run the tests that need timm (a download of several GB)"
	@echo "make test-lowest  run the tests at the lower bounds in pyproject.toml (several GB too)"
	@echo "make lint         check style, types and the order of imports"
	@echo "make format       apply the formatter and the safe lint fixes"
	@echo "make clean        remove the virtual environments"

demo: $(VENV)/has-demo
	$(BIN)/depthguard demo

test: $(VENV)/has-test $(MLSERVER_VENV)/ready
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder $(ARGS)

test-timm: $(TIMM_VENV)/ready
	$(TIMM_VENV)/bin/python -m pytest tests/models/test_timm.py $(ARGS)

test-lowest: $(LOWEST_VENV)/ready
	$(LOWEST_VENV)/bin/python -m pytest $(ARGS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) $(TIMM_VENV) $(MLSERVER_VENV) $(LOWEST_VENV)

$(VENV)/bin/pip $(TIMM_VENV)/bin/pip $(MLSERVER_VENV)/bin/pip $(LOWEST_VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "depthguard needs Python 3.11 or newer: name one, as in make demo PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)

# has-NAME marks that the package is installed with its extra NAME.
$(VENV)/has-%: pyproject.toml constraints.txt | $(VENV)/bin/pip
	@echo "Installing depthguard[$*] into $(VENV). The first time takes a few minutes."
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(TIMM_VENV)/ready: pyproject.toml constraints.txt | $(TIMM_VENV)/bin/pip
	grep -v '^torch==' constraints.txt > $(TIMM_VENV)/constraints.txt
	$(TIMM_VENV)/bin/python $(INSTALL) --constraint $(TIMM_VENV)/constraints.txt \
		torch==2.14.1 torchvision==0.29.1 timm pytest hypothesis --editable .
	@touch $@

$(MLSERVER_VENV)/ready: tests/models/mlserver.txt | $(MLSERVER_VENV)/bin/pip
	$(MLSERVER_VENV)/bin/python $(INSTALL) --no-deps --requirement $<
	@touch $@

# Each package that pyproject.toml names is at its lower bound, and what those need is at its newest.
# Ray is left out, since it would lift Starlette off its bound.
$(LOWEST_VENV)/ready: pyproject.toml | $(LOWEST_VENV)/bin/pip
	$(LOWEST_VENV)/bin/python $(INSTALL) uv
	echo ray > $(LOWEST_VENV)/excludes.txt
	$(LOWEST_VENV)/bin/uv pip install --quiet --python $(LOWEST_VENV)/bin/python \
		--excludes $(LOWEST_VENV)/excludes.txt --upgrade --resolution lowest-direct --editable '.[test,hub]'
	@touch $@

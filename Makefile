# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE := $(wildcard sunformer/ops/native/*.h sunformer/ops/native/*.cc sunformer/ops/cuda/*.cu*)
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: train reproduce gpu test test-hub test-all test-asan lint format

train: $(VENV)/installed  ## ARGS="--config=tiny" passes flags on
	$(BIN)/sunformer train $(ARGS)

reproduce: $(VENV)/installed  ## FULL=1, ONLY=fusion,cost, SEEDS=5, EXECUTOR=slurm and QUOTA=8 adjust it
	$(BIN)/python -m experiments.reproduce $(if $(filter-out 0,$(FULL)),--size=full) \
	  $(if $(ONLY),--only="$(ONLY)") $(if $(SEEDS),--seeds="$(SEEDS)") \
	  $(if $(EXECUTOR),--executor="$(EXECUTOR)") $(if $(QUOTA),--quota="$(QUOTA)")

gpu:  ## installs nothing, and runs on PYTHON as it is; PARTS=check,gpt2, OUT=DIR, UNLIMITED=1 and TOY=1 adjust it
	"$(PYTHON)" -m experiments.gpu.run --parts="$(PARTS)" $(if $(filter-out 0,$(TOY)),--toy) \
	  $(if $(filter-out 0,$(UNLIMITED)),--unlimited) $(if $(OUT),--out="$(OUT)")

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow and not hub and not processes" $(ARGS)

test-hub: $(VENV)/installed-peers
	$(PYTEST) -m "hub and not slow" $(ARGS)

test-all: $(VENV)/installed-peers test-asan  ## FULL=1 runs the slow tests at full size
	$(PYTEST) $(if $(filter-out 0,$(FULL)),--full) $(ARGS)

test-asan: $(VENV)/installed-dev
	tests/native/sanitize.sh $(BIN)/python

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*.cc
	$(BIN)/mypy

format: $(VENV)/installed-dev
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE) tests/native/*.cc

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "sunformer needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(PIP) --editable .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@ $(VENV)/installed

$(VENV)/installed-peers: $(VENV)/installed-dev
	$(PIP) ase lm-eval peft ray "sentence-transformers[train]" seqeval tmm torch torchao transformers trl
	touch $@

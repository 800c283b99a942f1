# Every target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet '$(TORCH)'
PYTEST := $(BIN)/python -m pytest
VERSIONS_HOME ?= .tools/versions
VERSIONS := bash tests/platforms/versions.sh $(VERSIONS_HOME)
# Wine is slow, so by default only what touches files, processes and the terminal.
WINDOWS_TESTS ?= tests/platforms/test_windows.py tests/api/test_load.py tests/api/test_open.py \
	tests/cli/test_main.py tests/files/test_atomic.py tests/files/test_changes.py \
	tests/files/test_without_rename.py tests/tools/write tests/tools/test_recover.py \
	tests/tools/test_shrink.py tests/training/checkpointer/test_checkpointer.py
TRANSFORMERS4_TESTS ?= stocks or finished or best or between or hub or subclasses
FUZZ_SECONDS ?= 300
FUZZERS := $(addprefix fuzz-,zip pickle runs legacy tar safetensors t7 numpy exported pieces archive tka)

.PHONY: reference test-transformers4 bench-trainer test-core test-mounts test-windows test-versions
.PHONY: test-device test-gpu bench-gpu
.PHONY: demo test lint test-stacks test-slow test-package test-oldest bench bench-archive bench-delta fuzz seeds $(FUZZERS)

demo: $(VENV)/.base
	@$(BIN)/python examples/demo.py $(if $(value FILE),"$$DEMO_FILE")
demo: export DEMO_FILE := $(value FILE)

reference: $(VENV)/.dev
	$(BIN)/python -m tests.reference

test: $(VENV)/.dev
	$(PYTEST) -n 2 --dist loadgroup

# The core's tests, on a copy of the package without its other folders.
test-core: $(VENV)/.dev
	$(BIN)/python -m tests.core_alone

lint: $(VENV)/.stacks
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-stacks: $(VENV)/.stacks
	$(PYTEST) -m 'stacks and not slow'

# `attach` on the oldest transformers that it accepts.
test-transformers4: $(VENV)/transformers4
	PYTHONPATH=$< $(PYTEST) -m 'stacks and not slow' tests/stacks/test_trainer.py \
		-p no:huggingface_hub -k '$(TRANSFORMERS4_TESTS)'

test-slow: $(VENV)/.stacks
	$(PYTEST) -n 2 -m slow

test-package: $(VENV)/.dev
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' bash tests/package.sh

# The tests that need CUDA, on a simulated device and on a real one.
test-device: $(VENV)/.dev
	$(BIN)/python -m tests.platforms.device simulated

test-gpu: $(VENV)/.dev
	$(BIN)/python -m tests.platforms.device real

bench-gpu: $(VENV)/.base
	$(BIN)/python -m benchmarks.gpu $(ARGS)

test-mounts: $(VENV)/.dev
	$(PYTEST) -m mounts tests/platforms/test_mounts.py

test-windows:
	PYTHON='$(PYTHON)' bash tests/platforms/wine.sh .tools/windows -m pytest $(WINDOWS_TESTS)

test-versions:
	$(VERSIONS) oldest tests/api tests/cli
	$(VERSIONS) python3.13 tests/api tests/cli
	$(VERSIONS) python3.14 tests/api tests/cli
	$(VERSIONS) torch2.5 tests/platforms/test_versions.py

# The oldest Python and torch that we claim.
test-oldest:
	$(MAKE) test PYTHON=python3.10 VENV=.venv-oldest TORCH=torch==2.6.0

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)
	$(if $(ARGS),,$(MAKE) bench-trainer)

bench-trainer: $(VENV)/.bench
	$(BIN)/python -W ignore::RuntimeWarning:runpy -m benchmarks.trainer $(ARGS)

bench-delta: $(VENV)/.bench
	$(BIN)/python -m benchmarks.delta $(ARGS)

bench-archive: $(VENV)/.bench
	$(BIN)/python -m benchmarks.archive $(ARGS)

fuzz: $(FUZZERS)

seeds: $(VENV)/.fuzz
	$(BIN)/python -m fuzz.seeds build/fuzz

$(FUZZERS): fuzz-%: seeds
	$(BIN)/python -m fuzz $* build/fuzz/$* -artifact_prefix=build/fuzz/$*- -verbosity=0 \
		-max_total_time=$(FUZZ_SECONDS) -max_len=16384 -timeout=30 -print_final_stats=1

$(VENV)/.base: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.base requirements-dev.txt
	$(INSTALL) --editable '.[remote]' --requirement requirements-dev.txt
	@touch $@

$(VENV)/.stacks: $(VENV)/.dev requirements-stacks.txt
	$(INSTALL) --requirement requirements-stacks.txt
	@touch $@

# With the releases of its time, since newer ones need a newer huggingface_hub.
$(VENV)/transformers4: | $(VENV)/.stacks
	$(BIN)/python -m pip install --quiet --no-deps --target $@ \
		'transformers==4.57.*' 'huggingface_hub<1' 'tokenizers==0.22.*' \
		'accelerate==1.12.*' 'datasets==4.0.*' 'peft==0.18.*'

# tensorizer and s3fs both need botocore, so pip has to choose their versions together.
$(VENV)/.bench: $(VENV)/.base benchmarks/requirements.txt
	$(INSTALL) --editable '.[remote]' --requirement benchmarks/requirements.txt
	@touch $@

$(VENV)/.fuzz: $(VENV)/.dev
	$(INSTALL) atheris
	@touch $@

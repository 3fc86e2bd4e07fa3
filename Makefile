# Every target sets up what it needs in .venv/. Pass options to a script with ARGS="...".
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
INSTALLED := .venv/.installed
export PATH := $(BIN):$(PATH)

.PHONY: demo test test-slow lint census bench bench-answer bench-architectures bench-batch bench-mixtures bench-quantized bench-ranks bench-serve bench-train bounds estimates templates gpu-bundle gpu-check

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(wildcard src/outsize/backend/kernels/native/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/outsize run HuggingFaceTB/SmolLM2-1.7B-Instruct "Why is the sky blue?" --ram 1.25GiB \
		--draft HuggingFaceTB/SmolLM2-135M-Instruct

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m "not slow" $(ARGS)

# Triton stays out of the environment, where torch would import it and take more memory.
build/triton: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ triton==3.7.0

test-slow: $(INSTALLED) build/triton
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m slow $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

census: $(INSTALLED)
	$(BIN)/python -m tests.compatibility.generation $(ARGS)
	$(BIN)/python -m tests.compatibility.parallel $(ARGS)
	$(BIN)/python -m tests.compatibility.training $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.headline $(ARGS)

bench-answer: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-architectures: $(INSTALLED)
	$(BIN)/python -m benchmarks.architectures $(ARGS)

bench-batch: $(INSTALLED)
	$(BIN)/python -m benchmarks.batch $(ARGS)

bench-mixtures: $(INSTALLED)
	$(BIN)/python -m benchmarks.mixtures $(ARGS)

bench-quantized: $(INSTALLED)
	$(BIN)/python -m benchmarks.quantized $(ARGS)

bench-ranks: $(INSTALLED)
	$(BIN)/python -m benchmarks.ranks $(ARGS)

bench-serve: $(INSTALLED)
	$(BIN)/python -m benchmarks.serve $(ARGS)

bench-train: $(INSTALLED)
	$(BIN)/python -m benchmarks.train $(ARGS)

bounds: $(INSTALLED)
	$(BIN)/python -m benchmarks.bounds $(ARGS)

templates: $(INSTALLED)
	$(BIN)/python -m benchmarks.templates $(ARGS)

estimates: $(INSTALLED)
	$(BIN)/python -m benchmarks.estimates $(ARGS)

# These two need no environment of ours. The check runs beside whichever torch $(PYTHON) has.
gpu-bundle:
	$(PYTHON) -m benchmarks.gpu_bundle $(ARGS)

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Where .ci/run puts MinIO, grpcurl, buf and Compose. Programs already on PATH come first.
export PATH := $(PATH):$(CURDIR)/.tools/conda/bin

.PHONY: help install demo test lint protos bench gpu

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-8s %s\n", $$1, $$2 }' Makefile

install: $(INSTALLED) ## Build .venv, with all that the tests need

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lorafleet needs Python 3.11 or later; name one with: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install ## Train, register and serve two tiny adapters
	@$(BIN)/python examples/demo.py

test: install ## Run the tests; ARGS go to pytest
	@$(BIN)/python -m pytest $(ARGS)

lint: install ## Check style, types, import direction, protos and stubs
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/generate-stubs --check
	@if command -v buf >/dev/null || [ "$$CI" = true ]; then echo buf lint; buf lint; \
	else echo "left out: buf lint, which needs buf on PATH"; fi

protos: install ## Generate the stubs from protos/
	scripts/generate-stubs

bench: install ## Run the benchmarks; ARGS go to them
	$(BIN)/python -m benchmarks $(ARGS)

# A GPU machine has a torch that suits its driver, so this uses the active Python and not .venv.
gpu: ## Run the CUDA tests and benchmarks with the active Python
	python -m pytest tests/cuda --confcutdir tests/cuda
	python -m benchmarks.cuda

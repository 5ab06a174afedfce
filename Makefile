# Each target sets up what it needs in .venv. ARGS passes flags: make run ARGS='--mode observe'
VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python3 python3.11 python3.12 python3.13 python3.14 python3.15 python
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Generated code refuses a protobuf runtime older than its generator, so this version sets the
# lower bound on protobuf in packages/sdk/pyproject.toml.
PROTOC_VERSION := 1.65.5
PROTOC := $(VENV)/protoc-$(PROTOC_VERSION)

.PHONY: help run demo test lint test-integration test-backends test-image chaos bench generate constraints setup
.NOTPARALLEL:

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-17s %s\n", $$1, $$2}' Makefile

run: $(VENV)/.installed ## Start the hop
	$(BIN)/spanguard serve $(ARGS)

demo: $(VENV)/.installed ## Start the hop with simulated agents
	$(BIN)/spanguard demo $(ARGS)

test: setup ## Run the unit tests
	$(BIN)/python -m pytest $(ARGS)

lint: setup ## Check style, types and layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-integration: setup ## Run the tests that start real servers
	$(BIN)/python -m pytest -o testpaths=tests/integration -n 2 --dist loadfile $(ARGS)

test-backends: setup ## Run the tests against real backends, which take minutes to install
	$(BIN)/python -m pytest -o testpaths=tests/backends $(ARGS)

chaos: setup ## Crash, starve and overload the hop; ARGS=--short takes minutes, not hours
	$(BIN)/python -m tests.chaos $(ARGS)

test-image: BASE ?= python:3.13-slim-bookworm
test-image: setup ## Build the image with buildah, on BASE, and check that it serves
	IMAGE_BASE=$(BASE) $(BIN)/python -m pytest tests/integration/test_deploy.py -k image $(ARGS)

bench: setup $(VENV)/.installed-bench ## Compare throughput with the Collector
	$(BIN)/python -m benchmarks.throughput $(ARGS)

generate: setup $(PROTOC) ## Remake the view schema's code and docs/reference
	PYTHONPATH=$(PROTOC) $(BIN)/python -m grpc_tools.protoc -Iproto_gen \
		--python_out=proto_gen --pyi_out=proto_gen spanguard_proto/view.proto
	$(BIN)/python -m tools.reference

constraints: | $(BIN)/pip ## Pin new dependencies; ARGS=--upgrade moves every pin
	$(INSTALL) uv
	$(BIN)/uv pip compile pyproject.toml --all-extras --python-version 3.11 --quiet \
		--no-header --no-annotate --output-file constraints.txt $(ARGS)

setup: $(VENV)/.installed-dev ## Install spanguard and the development tools in .venv

$(BIN)/pip:
	@for python in $(PYTHON); do \
		if "$$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then \
			echo "$$python -m venv $(VENV)"; exec "$$python" -m venv $(VENV); \
		fi; \
	done; \
	echo "spanguard needs Python 3.11 or newer; name one with PYTHON=/path/to/python" >&2; exit 1

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -c constraints.txt -e .
	@$(BIN)/python -m compileall -q service proto_gen
	@touch $@

$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -c constraints.txt -e '.[$*]'
	@$(BIN)/python -m compileall -q service proto_gen
	@touch $@ $(VENV)/.installed

# In a folder of its own, because as a dependency it would hold protobuf back to its own version.
$(PROTOC): | $(BIN)/pip
	$(INSTALL) --no-deps --target $@ grpcio-tools==$(PROTOC_VERSION)

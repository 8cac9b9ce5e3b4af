# Each target installs what it needs into a local virtual environment, and does so again
# whenever pyproject.toml changes.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint test-levels test-gpu test-onnx test-models test-ray stress bench bench-growth

# Generates text with GPT-2. For example: make demo ARGS='"Once upon a time" --tokens 100'
demo: $(VENV)/.has-examples
	$(BIN)/python examples/gpt2.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 -m "not (download or ray or stress or sweep) and (quick or not gpu)" $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --package benchmarks
	$(BIN)/lint-imports

# Runs the tests of ops and kernels with the instructions of each CPU level that this host has.
test-levels: $(VENV)/.has-dev
	levels=$$($(BIN)/python -m stagec info | sed -n 's/^runs targets:* *//p') && test -n "$$levels" && \
	for level in $$levels; do echo "CPU level $$level"; \
		STAGEC_CPU_LEVEL=$$level $(BIN)/pytest -n 2 tests/kernels tests/codegen tests/functional $(ARGS) || exit 1; \
	done

# Runs the GPU's own tests, and the tests of ops and kernels, on a simulated GPU. Needs no GPU.
test-gpu: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --offload tests/gpu tests/functional tests/kernels $(ARGS)

# Runs ONNX's own node tests, and every op at every opset against ONNX Runtime.
# With ARGS=--write, it renews docs/onnx-ops.md.
test-onnx: $(VENV)/.has-dev
	$(BIN)/python -m tools.onnx_node_tests $(ARGS)
	$(BIN)/pytest -n 2 -m sweep tests/onnx

# Downloads models, and compares their results with those of transformers.
test-models: $(VENV)/.has-dev $(VENV)/.has-reference
	$(BIN)/pytest -m download $(ARGS)

# Embeds a corpus on a local instance of Ray.
test-ray: $(VENV)/.has-dev $(VENV)/.has-ray
	$(BIN)/pytest -m ray $(ARGS)

# Random programs, threads, damaged files and large sizes. For a tenth: make stress ARGS=--share=0.1
stress: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 tests/stress $(ARGS)

# Compares stagec with its peers. For example: make bench ARGS='operators --only softmax'
bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Times jobs of ten times the usual size, and fails if one grows faster than it should.
bench-growth: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# MAX brings an MLIR of its own, so it is kept apart. It serves `make bench ARGS=--max`.
.venv-max:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet max numpy || { rm -rf $@; exit 1; }

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("stagec needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra. pip writes the bytecode of what it installs, but not of this checkout.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q stagec
	@touch $@

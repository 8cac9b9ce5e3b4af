# Each target installs what it needs into a local virtual environment, and does so again
# whenever pyproject.toml changes.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The newest Python that pyproject.toml allows. Unless one is named, micromamba installs it.
NEWEST_PYTHON ?= .venv-python-3.14/bin/python
QUICK := -m "not (browser or download or ray or stress or sweep) and (quick or not gpu)"

.PHONY: demo test lint test-levels test-floors test-newest test-gpu test-onnx test-models test-ray
.PHONY: test-sweeps test-browser dialect docs stress bench bench-growth

# Generates text with GPT-2. For example: make demo ARGS='"Once upon a time" --tokens 100'
demo: $(VENV)/.has-examples
	$(BIN)/python examples/gpt2.py $(ARGS)

test: lint
	$(BIN)/pytest -n 2 $(QUICK) $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --package benchmarks
	$(BIN)/lint-imports

# Generates the dialect's IRDL file from the classes of the ops.
dialect: $(VENV)/.has-dev
	$(BIN)/python -m tools.write_dialect

# Builds the manual into build/docs. A broken link or a malformed docstring fails it.
docs: $(VENV)/.has-docs
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning docs build/docs $(ARGS)

# Runs the tests of ops and kernels with the instructions of each CPU level that this host has.
test-levels: $(VENV)/.has-dev
	levels=$$($(BIN)/python -m stagec info | sed -n 's/^runs targets:* *//p') && test -n "$$levels" && \
	for level in $$levels; do echo "CPU level $$level"; \
		STAGEC_CPU_LEVEL=$$level $(BIN)/pytest -n 2 -m "not (any_host or sweep)" tests/kernels tests/codegen tests/functional $(ARGS) || exit 1; \
	done

# Runs the wider variants of the quick tests, and reads the assembly for CPUs that are not at hand.
test-sweeps: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 -m sweep --ignore=tests/onnx $(ARGS)

# Runs the tests that lean on other packages, with the oldest versions that pyproject.toml allows.
test-floors: .venv-floors/.has-test
	.venv-floors/bin/pytest -n 2 $(QUICK) $(ARGS) $(addprefix tests/, \
		cli compatibility deploying examples frontend functional onnx runtime \
		graph/test_query_structure.py gpu/test_dlpack.py gpu/test_driver.py)

# Runs the quick tests, but for those of generated code, on the newest Python and newest packages.
test-newest: .venv-newest/.has-test
	.venv-newest/bin/pytest -n 2 $(QUICK) $(ARGS) $(addprefix --ignore=tests/, \
		array_api batching benchmarks c_library codegen functional kernels outlining random_numbers \
		test_random_programs.py)

# Runs the GPU's own tests, and the tests of ops and kernels, on a simulated GPU. Needs no GPU.
test-gpu: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 --offload -m "not sweep" tests/gpu tests/functional tests/kernels $(ARGS)

# Runs ONNX's own node tests, and every op at every opset against ONNX Runtime.
# With ARGS=--write, it renews docs/onnx-ops.md.
test-onnx: $(VENV)/.has-dev
	$(BIN)/python -m tools.onnx_node_tests $(ARGS)
	$(BIN)/pytest -n 2 -m sweep tests/onnx

# Downloads models, and compares their results with those of transformers.
test-models: $(VENV)/.has-dev $(VENV)/.has-reference $(VENV)/.has-silero
	$(BIN)/pytest -n 2 --dist loadfile -m download $(ARGS)

# Embeds a corpus on a local instance of Ray.
test-ray: $(VENV)/.has-dev $(VENV)/.has-ray
	$(BIN)/pytest -m ray $(ARGS)

# Uses the page that `visualize` writes. Needs `chromium` on the PATH, or its path in CHROMIUM.
test-browser: $(VENV)/.has-dev $(VENV)/.has-browser
	$(BIN)/pytest -m browser tests/graph $(ARGS)

# Random programs, threads, damaged files and large sizes. For a tenth: make stress ARGS=--share=0.1
stress: $(VENV)/.has-dev
	$(BIN)/pytest -n 2 tests/stress $(ARGS)

# Compares stagec with its peers. For example: make bench ARGS='operators --only softmax'
bench: $(VENV)/.has-bench $(VENV)/.has-silero
	$(BIN)/python -m benchmarks $(ARGS)

# Times jobs of ten times the usual size, and fails if one grows faster than it should.
bench-growth: $(VENV)/.has-dev
	$(BIN)/python -m benchmarks.scaling $(ARGS)

# MAX brings an MLIR of its own, so it is kept apart. It serves `make bench ARGS=--max`.
.venv-max:
	$(PYTHON) -m venv $@
	$@/bin/python -m pip install --quiet max numpy || { rm -rf $@; exit 1; }

.venv-floors/.has-test: $(VENV)/.has-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip compile --quiet --python $(@D) --resolution lowest-direct --only-binary :all: \
		--no-deps --extra cuda --extra examples --extra onnx pyproject.toml -o $(@D)/floors.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraint $(@D)/floors.txt --editable ".[test]"
	@touch $@

.venv-newest/.has-test: $(VENV)/.has-dev | $(filter .venv-%, $(NEWEST_PYTHON))
	$(BIN)/uv venv --quiet --clear --python $(NEWEST_PYTHON) $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[test]"
	@touch $@

.venv-python-%/bin/python:
	micromamba create --quiet --yes --prefix "$(CURDIR)/.venv-python-$*" -c conda-forge python=$*

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("stagec needs Python 3.11 to 3.14: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

# Only the ONNX files of this package are read, so it comes without PyTorch and torchaudio.
$(VENV)/.has-silero: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps silero-vad==6.3
	@touch $@

# One stamp for each extra. pip writes the bytecode of what it installs, but not of this checkout.
$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q stagec
	@touch $@

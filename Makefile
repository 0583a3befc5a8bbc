VENV := .venv
BIN := $(VENV)/bin
OUT ?= bench.json
# MindSpore 2.10 has no build for Python 3.13.
CANDIDATES := $(PYTHON) python3 python3.12 python3.11 python3.10
SUPPORTED := import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))

.PHONY: demo test test-all lint faults bench parity docs

demo: $(VENV)/base.done  ## Train a denoiser on the bundled photographs
	$(BIN)/python cli.py denoising

test: $(VENV)/dev.done  ## Set STEPCELL_DATA to include the tests on real data
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-all: test  ## Also the manual, every preset and model, and fresh installs
	$(BIN)/pytest -n 2 --dist loadgroup -m slow

lint: $(VENV)/dev.done
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

faults: $(VENV)/base.done  ## Kill runs of every task 100 times, resume them, and compare
	$(BIN)/python -m benchmarks.faults

bench: $(VENV)/dev.done .venv-bench/references.done  ## Time training and prediction against their peers, and each interface
	$(BIN)/python -m benchmarks.speed --out $(OUT)
	$(BIN)/python -m benchmarks.interfaces --out $(basename $(OUT))-interfaces.json

parity: $(VENV)/base.done .venv-bench/references.done  ## Compare each published architecture with its reference
	$(BIN)/python -m benchmarks.parity

docs: $(VENV)/base.done  ## Write docs/api.md from the docstrings
	$(BIN)/python docs/api.py

.venv-bench/references.done: .venv-bench/torch.done
	.venv-bench/bin/pip install --quiet onnx onnxruntime onnxscript spandrel timm transformers
	.venv-bench/bin/pip install --quiet --no-deps --no-build-isolation basicsr==1.4.2 bob.bio.face==8.0.1
	@# Its one other dependency sends telemetry.
	.venv-bench/bin/pip install --quiet --no-deps openvino
	@touch $@

# The PyTorch peers borrow .venv's libraries for their data, so they need the same Python.
.venv-bench/torch.done: | $(BIN)/pip
	$(BIN)/python -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1
	@touch $@

$(BIN)/pip:
	@for python in $(CANDIDATES); do \
		if $$python -c '$(SUPPORTED)' 2>/dev/null && $$python -m venv $(VENV); then exit 0; fi; \
	done; \
	echo 'Install Python 3.10, 3.11 or 3.12 with its venv module, or name one: make PYTHON=/path/to/python' >&2; exit 1

$(VENV)/base.done: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/dev.done: setup.cfg | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/base.done

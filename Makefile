# Every target sets up what it needs in .venv. Only image, e2e, benchmark and many-nodes need root.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test image e2e check format stubs benchmark soak many-nodes requirements clean

demo: $(READY)
	$(BIN)/gpu-dra demo

# Many tests wait for other processes, so there are more workers than cores.
test: $(READY)
	$(BIN)/pytest --ignore=tests/e2e --numprocesses=$$(($$(nproc) + 2)) --dist=worksteal $(ARGS)

# For the test cluster. docs/install.md builds it for others.
image: $(READY)
	$(BIN)/python -m hack.image build/image.tar

# The tests share one node, so what a failed one leaves would fail the rest slowly.
e2e: image
	$(BIN)/python -m hack.cluster run -- $(BIN)/pytest --exitfirst tests/e2e $(ARGS)
	$(BIN)/python -m hack.cluster run --no-alpha-gates -- $(BIN)/pytest --exitfirst tests/e2e -m any_gates $(ARGS)

check: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python hack/stubs.py --check

format: $(READY)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

stubs: $(READY)
	$(BIN)/python hack/stubs.py

# With bytecode, as in the image. Only the pods rows need a kubelet, and only --plot matplotlib.
benchmark: $(READY)
	$(BIN)/python -m compileall -q plugin cdi
	$(if $(findstring --plot,$(ARGS)),$(BIN)/pip install --quiet --editable '.[plot]')
	$(BIN)/python -m hack.cluster run $(if $(filter pods,$(ARGS)),,--control-plane-only) -- \
		$(BIN)/python -m hack.benchmark $(ARGS)

soak: $(READY)
	$(BIN)/python -m hack.soak $(ARGS)

many-nodes: $(READY)
	$(BIN)/python -m hack.cluster run --control-plane-only -- $(BIN)/python -m hack.many_nodes $(ARGS)

# Pins the newest versions that pyproject.toml allows.
requirements: clean
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip freeze --exclude-editable > requirements.txt

clean:
	rm -rf .venv

$(READY): pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

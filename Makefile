PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
DEVICE ?= cuda
QUICK := $(addprefix tests/, device/test_budgets.py step/test_backward.py step/test_parity.py \
	step/test_step_edges.py parallel/test_hooks_on_the_step.py parallel/test_layout.py)

.PHONY: demo test test-all quick lint docs bench bench-ranks bench-lanes chart gpu launchers

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

.venv/launchers-installed: .venv/installed requirements-launchers.txt
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-launchers.txt
	touch $@

# samestep goes in too, so that every contestant runs on the same packages.
.venv-peers/installed: benchmarks/requirements-peers.txt pyproject.toml
	$(PYTHON) -m venv .venv-peers
	$(PEERS)/pip install --quiet -r benchmarks/requirements-peers.txt
	$(PEERS)/pip install --quiet --no-deps --editable .
	touch $@

.venv-docs/installed: docs/requirements.txt
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet -r docs/requirements.txt
	touch $@

launchers: .venv/launchers-installed

demo: .venv/installed
	rm -rf runs/demo
	mkdir -p runs/demo
	$(BIN)/samestep run --ranks 4 -n 2 examples/plain_ddp.py 2>&1 | tee runs/demo/ranks-two.txt
	$(BIN)/samestep run --ranks 4 -n 1 examples/plain_ddp.py 2>&1 | tee runs/demo/ranks-one.txt
	@grep -q digest runs/demo/ranks-one.txt
	@test "$$(tail -n 1 runs/demo/ranks-one.txt)" = "$$(tail -n 1 runs/demo/ranks-two.txt)"
	@echo "The same bits from an unedited DDP script, with 2 ranks at a time and with 1."
	@echo
	$(BIN)/samestep train images -n 2 --out runs/demo/two
	$(BIN)/samestep train images -n 1 --out runs/demo/one > runs/demo/one.txt
	@echo
	@$(BIN)/samestep inspect runs/demo/two | awk '/^step/ {d = $$NF} END {print "2 processes:", d}'
	@awk '/^digest/ {print "1 process:  ", $$NF}' runs/demo/one.txt
	@cmp runs/demo/one/model.safetensors runs/demo/two/model.safetensors && echo "The same bits."

test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m "not slow"

test-all: test
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m slow

# The step: its arithmetic, the reducer, and its budgets on a simulated device.
quick: .venv/installed
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder $(QUICK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv-docs/installed
	.venv-docs/bin/mkdocs build

bench: bench-ranks bench-lanes

# For a part of it: make bench-ranks ARGS="C2 C8 --rounds 3"
bench-ranks: .venv-peers/installed
	$(PEERS)/python benchmarks/ranks.py $(ARGS)

# For a part of it: make bench-lanes ARGS="A C --contestants samestep tuned limit"
bench-lanes: .venv-peers/installed
	$(PEERS)/python benchmarks/throughput.py $(ARGS)

chart:
	$(PYTHON) benchmarks/chart.py runs/bench/throughput.json docs/throughput.svg

# It makes no venv, and takes the torch and pytest of $(PYTHON). The benchmark runs even if a test
# fails. To try it without a GPU: make gpu DEVICE=sim PYTHON=.venv/bin/python
gpu: export PYTHONPATH := $(CURDIR)/src
gpu: export PYTORCH_NVML_BASED_CUDA_CHECK := 1
gpu:
	TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest -q -rs tests/device/test_on_a_device.py; tests=$$?; \
	$(PYTHON) benchmarks/gpu.py --device $(DEVICE) $(if $(filter sim,$(DEVICE)),--small) && exit $$tests

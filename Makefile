PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
DEVICE ?= cuda
QUICK := $(addprefix tests/, device/test_budgets.py step/test_backward.py step/test_parity.py \
	step/test_step_edges.py parallel/test_hooks_on_the_step.py parallel/test_layout.py)
GPU_PARTS := gpu-tests gpu-bench gpu-stuck
GPU_TESTS := tests/device/test_fronts_on_a_device.py tests/device/test_on_a_device.py
# A test has up to four processes, which mostly wait. With 0, pytest itself runs the tests.
GPU_WORKERS ?= $(shell echo $$(($$(nproc) / 3)))

.PHONY: demo test test-all quick lint docs bench launchers
.PHONY: gpu $(GPU_PARTS)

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
	@echo "A recipe on 3 processes, of which the last is killed after 60 steps:"
	@$(BIN)/samestep train images -n 3 --min-processes 2 --out runs/demo/three & launcher=$$!; \
	while kill -0 $$launcher && ! grep -qs '"call":60,' runs/demo/three/trace.jsonl; do sleep 0.05; done; \
	kill -KILL $$(awk '{print $$NF}' /proc/$$launcher/task/$$launcher/children); \
	wait $$launcher
	$(BIN)/samestep train images -n 1 --out runs/demo/one > runs/demo/one.txt
	@echo
	@$(BIN)/samestep inspect runs/demo/three | awk '/^step/ {d = $$NF} END {print "3 processes, one killed:", d}'
	@awk '/^digest/ {print "1 process:              ", $$NF}' runs/demo/one.txt
	@grep -q 'no step is lost' runs/demo/three/logs/process-0.log
	@cmp runs/demo/one/model.safetensors runs/demo/three/model.safetensors && echo "The same bits."

test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder -m "not slow"

# In one session, where the short files of `make test` keep the cores busy to the end.
test-all: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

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

# It lists what can be measured. To measure: make bench WHAT="throughput A C --rounds 3"
bench: .venv-peers/installed
	$(PEERS)/python benchmarks $(WHAT)

# It makes no venv, and takes the torch and pytest of $(PYTHON). Every part runs, even if one fails,
# and never beside another. To try it without a GPU: make gpu DEVICE=sim PYTHON=.venv/bin/python
gpu:
	@$(MAKE) --no-print-directory --jobs=1 --keep-going $(GPU_PARTS)

$(GPU_PARTS): export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
$(GPU_PARTS): export PYTORCH_NVML_BASED_CUDA_CHECK := 1
$(GPU_PARTS): export TEST_DEVICE := $(DEVICE)

gpu-tests:
	$(PYTHON) -m pytest -q -rsf -n $(GPU_WORKERS) -k "not stuck_kernel" $(GPU_TESTS)

gpu-bench:
	$(PYTHON) benchmarks/gpu.py --device $(DEVICE) $(if $(filter sim,$(DEVICE)),--small)

# These occupy the device with kernels that don't end.
gpu-stuck:
	$(PYTHON) -m pytest -q -rsf -k stuck_kernel tests/device/test_on_a_device.py

PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin

.PHONY: demo test lint bench chart gpu launchers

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

launchers: .venv/launchers-installed

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/samestep train images -n 2 --out runs/demo/two
	$(BIN)/samestep train images -n 1 --out runs/demo/one > runs/demo/one.txt
	@echo
	@$(BIN)/samestep inspect runs/demo/two | awk '/^step/ {d = $$NF} END {print "2 processes:", d}'
	@awk '/^digest/ {print "1 process:  ", $$NF}' runs/demo/one.txt
	@cmp runs/demo/one/model.safetensors runs/demo/two/model.safetensors && echo "The same bits."

test: .venv/installed
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# For a part of it: make bench ARGS="A C --contestants samestep tuned limit"
bench: .venv-peers/installed
	$(PEERS)/python benchmarks/throughput.py $(ARGS)

chart:
	$(PYTHON) benchmarks/chart.py runs/bench/throughput.json docs/throughput.svg

gpu: .venv/installed
	$(BIN)/pytest -q -rs tests/clusters/test_cuda.py
	$(BIN)/python benchmarks/throughput.py --cuda

PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

.PHONY: verify test test-planted test-quick test-deep lint docs notebooks bench seeds calibrate mutants

verify: .venv/.ready
	@$(BIN)/widelimit verify $(ARGS)

test: .venv/.has-ci
	$(PYTEST) -m "not deep and not planted" $(ARGS)

test-planted: .venv/.has-ci
	$(PYTEST) -m planted $(ARGS)

test-quick: .venv/.has-ci
	$(PYTEST) -m quick $(ARGS)

test-deep: .venv/.has-ci
	$(PYTEST) --hypothesis-profile=deep $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Open site/index.html. A broken link, anchor or docstring fails the build.
docs: .venv/.has-docs
	$(BIN)/mkdocs build --strict $(ARGS)

# Reruns them in place, or into the folder INTO.
notebooks: .venv/.has-notebooks
	$(BIN)/python -m nbconvert --to notebook --execute --ExecutePreprocessor.record_timing=False \
		--ExecutePreprocessor.timeout=600 --output-dir $(or $(INTO),notebooks) notebooks/*.ipynb

bench: .venv/.has-ci .venv-peer/.ready
	$(BIN)/python benchmarks/against_peer.py --peer .venv-peer/bin/python $(ARGS)
	$(BIN)/python benchmarks/gradients.py --peer .venv-peer/bin/python $(ARGS)
	$(BIN)/python benchmarks/encoder.py --peer .venv-peer/bin/python $(ARGS)
	$(if $(GRAPHS),$(BIN)/python benchmarks/graphs.py "$(GRAPHS)",@echo "For the graph NTK, give GRAPHS=PROTEINS.zip")
	$(BIN)/python benchmarks/scaling.py $(ARGS)
	$(BIN)/python benchmarks/resources.py $(ARGS)
	$(BIN)/python benchmarks/activations.py $(ARGS)
	$(BIN)/python benchmarks/ratios.py $(ARGS)
	$(BIN)/python benchmarks/inducing.py $(if $(MNIST),--mnist "$(MNIST)")
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/theory.py
	$(BIN)/python benchmarks/check_ntk.py

seeds: .venv/.has-test
	$(BIN)/python benchmarks/seeds.py $(ARGS)

calibrate: .venv/.has-test
	$(BIN)/python benchmarks/calibrate.py $(ARGS)

mutants: .venv/.has-mutants
	$(BIN)/python -m benchmarks.mutants $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("widelimit needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@

# neural-tangents is archived, and imports only on Python 3.11 with these pins.
PEER_PYTHON ?= python3.11
.venv-peer/.ready:
	$(PEER_PYTHON) -m venv .venv-peer
	.venv-peer/bin/pip install --quiet jax==0.4.30 jaxlib==0.4.30 'numpy<2' tensorflow-cpu==2.16.2 frozendict dm-tree setuptools
	.venv-peer/bin/pip install --quiet --no-deps neural-tangents==0.6.5 tf2jax==0.3.6
	@touch $@

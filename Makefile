# PYTHON only installs uv, so any version will do. uv finds or downloads the interpreter in .python-version.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

.PHONY: demo test test-lite test-ci test-install lint docs install install-lite

demo: install
	$(BIN)/lesionkit demo

test: install
	$(PARALLEL_PYTEST)

test-lite: install
	$(BIN)/python -m pytest -m install tests/install/test_lite.py

# `test` and `test-lite` in one pytest run, so that they share the imports and the trained models.
test-ci: install
	$(PARALLEL_PYTEST) -m '' --ignore tests/install/test_full.py --durations 20

# Downloads PyTorch several times, so it is too slow for CI.
test-install: install
	$(BIN)/python -m pytest -m install tests/install

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: install
	$(BIN)/python scripts/stage_docs.py
	$(BIN)/zensical build --clean --strict

install: .venv/installed

install-lite: .venv-lite/pyvenv.cfg | $(UV)
	$(UV) pip install --python .venv-lite --reinstall-package lesionkit ./lite

.venv/installed: pyproject.toml .venv/pyvenv.cfg | $(UV)
	$(UV) pip install --python .venv --compile-bytecode --editable '.[dev]'
	touch $@

.venv/pyvenv.cfg .venv-lite/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --clear --seed $(@D)

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv

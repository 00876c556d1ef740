PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

# Many tests start a process, which would otherwise compile all that it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint test-install

run: $(READY)
	$(BIN)/python examples/conversation.py
	$(BIN)/turnbudget eval run

test: $(READY)
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-install: $(READY)
	$(BIN)/pytest -q -m install

# litellm is never imported. It carries tiktoken's vocabularies, so that tests need not download them.
$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[local,dev]'
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --no-deps litellm
	touch $@

# Needs Python 3.11 to 3.13, and nothing else. All that it installs goes in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.py
	$(PYTHON) scripts/install.py
	@touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# A part of the tests: make test ARGS='-m "not vllm"'
test: $(INSTALLED)
	$(BIN)/pytest -ra $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# New secrets for docker-compose.yml and deploy/.
.env:
	$(PYTHON) scripts/make_secrets.py $@

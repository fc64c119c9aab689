# Needs Python 3.11 to 3.13, and nothing else. All that it installs goes in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-fake test-vllm lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.py
	$(PYTHON) scripts/install.py
	@touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

# Two halves side by side: one mostly computes, and the other mostly waits.
test: $(INSTALLED)
	@$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-fake test-vllm

test-fake: $(INSTALLED)
	$(BIN)/pytest -q -ra -m "not vllm" $(ARGS)

test-vllm: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -ra -m vllm $(ARGS)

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

# Needs Python 3.11 to 3.13, and nothing else. All that it installs goes in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# Most tests wait more than they compute, so two cores carry four test processes.
JOBS ?= 4
# Tests start hundreds of processes, which must not compile the source anew or spin idle threads.
PYTEST := env -u PYTHONDONTWRITEBYTECODE OMP_NUM_THREADS=1 $(BIN)/pytest -q -ra \
	--numprocesses $(JOBS) --dist loadgroup --no-loadscope-reorder --ignore tests/gpu

.PHONY: install check-driver demo test test-tenth test-all test-fake test-vllm test-gpu lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml scripts/install.py
	$(PYTHON) scripts/install.py
	@touch $@

# Run this before pulling or building the GPU image. `make install` checks by itself.
check-driver:
	@$(PYTHON) scripts/check_driver.py

demo: $(INSTALLED)
	$(BIN)/python examples/demo.py

test: $(INSTALLED)
	$(PYTEST) -m "not slow" $(ARGS)

# A tenth of the slow tests, the next with each commit. `make test-tenth TENTH=3` repeats one.
TENTH ?= $(shell expr $$(git rev-list --count HEAD) % 10)
test-tenth: $(INSTALLED)
	$(PYTEST) --tenth $(TENTH) $(ARGS)

# In two runs, since the processes of the first hold gigabytes that the slow tests need.
test-all: test
	$(PYTEST) -m slow $(ARGS)

# The two halves of `make test`.
test-fake: $(INSTALLED)
	$(PYTEST) -m "not slow and not vllm" $(ARGS)

test-vllm: $(INSTALLED)
	$(PYTEST) -m "not slow and vllm" $(ARGS)

# On a machine with a GPU. The other targets leave these tests out.
test-gpu: $(INSTALLED)
	$(BIN)/pytest -q -ra -s tests/gpu $(ARGS)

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

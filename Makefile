PYTHON := .venv/bin/python

.PHONY: setup setup-tests demo test test-jobs test-all lint bench

setup: .venv/installed

.venv/installed: requirements.txt tests/jobs/requirements-wandb.txt pyproject.toml scripts/setup_venv.sh
	scripts/setup_venv.sh
	touch $@

# A second PyTorch, of 5 GB, which only the longer tests need.
setup-tests: .venv/other/torch-newest/installed

.venv/other/torch-newest/installed: requirements-newest-torch.txt | setup
	scripts/setup_venv.sh newest-torch
	touch $@

# make demo TEXT=book.txt trains on a file of your own.
demo: setup
	$(PYTHON) scripts/demo.py $(if $(TEXT),--text "$(TEXT)")

test: setup
	$(PYTHON) -m pytest -m "not job and not slow" -n 2 --dist loadgroup $(ARGS)

test-jobs: setup-tests
	$(PYTHON) -m pytest -m "job and not slow" $(ARGS)

test-all: setup-tests
	$(PYTHON) -m pytest -m "" $(ARGS)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# make bench ARGS="idle goodput" runs only those sections.
bench: setup
	scripts/bench $(ARGS)

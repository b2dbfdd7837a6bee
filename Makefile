PYTHON ?= python3
VENV ?= .venv
# More than there are cores, since many tests wait on a server. 0 runs them in one process.
WORKERS ?= 4
RUN = $(VENV)/bin/python

# Container images often set this, and then every worker and server compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test unit lint demo bench soak servers

test: $(VENV)/.ready servers
	$(RUN) -m pytest -n $(WORKERS) --maxschedchunk 1 $(ARGS)

unit: $(VENV)/.ready
	$(RUN) -m pytest tests/unit $(ARGS)

lint: $(VENV)/.ready
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy --strict src
	$(VENV)/bin/lint-imports

demo: $(VENV)/.ready
	$(RUN) -m benchmarks.demo

bench: $(VENV)/.ready
	scripts/ensure-redis.sh
	$(RUN) -m benchmarks $(ARGS)

soak: $(VENV)/.ready
	$(RUN) -m benchmarks.soak $(ARGS)

servers:
	scripts/ensure-redis.sh
	scripts/ensure-postgres.sh
	scripts/ensure-prometheus.sh

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(RUN) -m pip install --quiet uv
	$(RUN) -m uv pip install --quiet --python $(RUN) --editable '.[dev]'
	touch $@

PYTHON ?= python3
VENV ?= .venv
HEAVY_VENV ?= .venv-heavy
# More than there are cores, since many tests wait on a server. 0 runs them in one process.
WORKERS ?= 4
RUN = $(VENV)/bin/python

# Container images often set this, and then every worker and server compiles all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-heavy unit lint demo bench soak servers

test: $(VENV)/.ready servers
	$(RUN) -m pytest -n $(WORKERS) --maxschedchunk 1 $(ARGS)

# Tests against large frameworks, which get an environment of their own.
test-heavy: $(HEAVY_VENV)/.ready servers
	$(HEAVY_VENV)/bin/python -m pytest tests/heavy $(ARGS)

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

$(HEAVY_VENV)/.ready: $(VENV)/.ready
	$(RUN) -m uv venv --quiet --allow-existing --python $(RUN) $(HEAVY_VENV)
	$(RUN) -m uv pip install --quiet --python $(HEAVY_VENV) --editable '.[test]' --group heavy
	touch $@

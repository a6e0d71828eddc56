PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint install

demo: install
	$(BIN)/fedbeat demo

test: install
	$(BIN)/pytest -q -n 2

# These need the programs that .ci/run installs. Their lengths differ, so idle workers take over.
test-slow: install
	$(BIN)/pytest -q -n 2 -m slow --dist worksteal --durations 10

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	@# On all cores, where pip uses one. Some packages ship files for other Pythons, which fail.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
	touch $@

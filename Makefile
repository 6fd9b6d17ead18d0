# `make demo` and `make test` each build an environment of their own with uv, from plain python3.
PYTHON ?= python3
UV := .venv-uv/bin/uv
DEMO := .venv-demo
DEV := .venv
PACKAGE_FILES := $(shell find src/vitalfew flows tasks configs -type f -not -path '*/__pycache__/*' -not -path '*/.vitalfew/*')

.PHONY: demo test test-all test-properties lint docs pytest benchmarks pins

demo: $(DEMO)/installed
	test -d demo || $(DEMO)/bin/vitalfew init wing demo
	$(DEMO)/bin/vitalfew run demo/study.toml

test: pytest lint docs

# With every case of the slow tests, which would take CI past its 25 minutes.
test-all: TESTS = --thorough
test-all: test

# Fresh random studies for each of its two cases, where the tests take a few seeded ones.
EXAMPLES ?= 250
test-properties: TESTS = tests/test_study_properties.py --examples $(EXAMPLES)
test-properties: pytest

pytest: $(DEV)/linked
	$(DEV)/bin/pytest -n auto --dist worksteal $(TESTS)

lint: $(DEV)/linked
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy -p vitalfew
	$(DEV)/bin/lint-imports --no-cache

# The manual as a site, in build/site. A broken link within it is an error.
docs: $(DEV)/linked
	$(DEV)/bin/sphinx-build -q -W -d build/doctrees docs build/site

# Adds the peers to the development environment. docs/benchmarks.md lists the commands.
benchmarks: $(DEV)/linked
	$(UV) pip install -q -p $(DEV) -c constraints.txt -r pyproject.toml --extra benchmarks

pins: $(UV)
	$(UV) pip compile -q pyproject.toml --all-extras --universal --upgrade \
		--no-annotate --no-header -o constraints.txt

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q --disable-pip-version-check 'uv>=0.14,<1'

$(DEMO)/installed: $(UV) pyproject.toml constraints.txt
	$(UV) venv -q --allow-existing -p $(PYTHON) $(DEMO)
	$(UV) pip install -q -p $(DEMO) -c constraints.txt --compile-bytecode -e .
	touch $@

# The tests need Cantera, and so the Python of .python-version, which uv finds or fetches.
$(DEV)/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv -q --clear $(DEV)

$(DEV)/installed: $(DEV)/pyvenv.cfg pyproject.toml constraints.txt
	$(UV) pip install -q -p $(DEV) -c constraints.txt --compile-bytecode -r pyproject.toml --extra test
	touch $@

# mypy follows the package's folder mapping only through a strict install, which links file by file.
$(DEV)/linked: $(DEV)/installed $(PACKAGE_FILES)
	$(UV) pip install -q -p $(DEV) --no-deps --reinstall -C editable_mode=strict -e .
	$(DEV)/bin/python -m compileall -q build/__editable__.*
	touch $@

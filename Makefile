PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Without bytecode, each of the many processes that the tests start compiles its imports again.
unexport PYTHONDONTWRITEBYTECODE
# The tests make network namespaces and start sshd, which takes root.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$(PATH)")

.PHONY: demo test test-quick test-gpu gpu-packages lint bench plugins

# Without .venv, the demo gets an environment that has only what it needs.
DEMO_VENV := $(if $(wildcard .venv/installed),.venv,.venv-demo)
demo: $(DEMO_VENV)/installed
	$(DEMO_VENV)/bin/python examples/demo.py

# Provisioning waits for the network and the cloud tests for their providers, so more run at once than there are cores.
test: .venv/installed
	$(MAKE) --no-print-directory -j2 lint .tools/installed
	$(AS_ROOT) $(BIN)/pytest -n 5 --dist worksteal --durations 15 $(ARGS)

# The logic's tests, which need no root, engine or torch. Without .venv, they get a small environment of their own.
QUICK_VENV := $(if $(wildcard .venv/installed),.venv,.venv-quick)
test-quick: $(QUICK_VENV)/installed
	$(QUICK_VENV)/bin/pytest -n auto --maxprocesses 4 --dist worksteal --durations 5 tests/quick $(ARGS)

# It installs nothing. It uses .venv if there is one, and else $(PYTHON), with what `make gpu-packages` has fetched.
test-gpu: export PYTHONPATH := $(CURDIR)/src:$(CURDIR)/.gpu/site-packages
test-gpu:
	$(PYTHON) tests/gpu/check_machine.py
	$(PYTHON) -m pytest --confcutdir tests/gpu -p no:cacheprovider --durations 5 tests/gpu $(ARGS)

# For a GPU machine that has torch and no package index: copy .gpu/ there with the checkout.
GPU_PYTHON ?= 3.12
gpu-packages: .venv/installed
	rm -rf .gpu
	$(BIN)/uv pip install --quiet --target .gpu/site-packages --python-version $(GPU_PYTHON) \
	  --python-platform x86_64-manylinux_2_28 -r tests/gpu/requirements.txt

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .tools/installed
	$(AS_ROOT) $(BIN)/python -m benchmarks $(ROWS)

# Pulumi's own AWS and GCP plugins, which the tests then use in place of their stand-ins.
plugins: .tools/installed
	for cloud in aws gcp; do \
	  version=$$($(BIN)/python -c "import importlib.metadata as m; print(m.version('pulumi-$$cloud'))"); \
	  $(AS_ROOT) env PULUMI_HOME=$(CURDIR)/.tools/pulumi .tools/engine/bin/pulumi plugin install resource $$cloud $$version || exit; \
	done

# uv does not read pip's settings, so hand it the folder of wheels that pip would use.
.venv/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv $(addprefix --find-links ,$(PIP_FIND_LINKS)) -r requirements-dev.txt
	touch $@

.venv-quick/installed: tests/quick/requirements.txt
.venv-demo/installed: examples/demo-requirements.txt
# These take their versions from requirements-dev.txt. A constraint can name no extras.
.venv-quick/installed .venv-demo/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(@D)
	echo '*' > $(@D)/.gitignore
	$(@D)/bin/python -m pip install --quiet uv
	grep == requirements-dev.txt | sed 's/\[.*\]//' > $(@D)/constraints.txt
	$(@D)/bin/uv pip install --quiet --python $(@D) $(addprefix --find-links ,$(PIP_FIND_LINKS)) \
	  -c $(@D)/constraints.txt -r $(filter %requirements.txt,$^)
	touch $@

.tools/installed: .venv/installed $(wildcard tests/provision/*.py)
	$(AS_ROOT) $(BIN)/python -m tests.provision
	$(AS_ROOT) touch $@

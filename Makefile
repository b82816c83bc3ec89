# Each target sets up what it needs in $(VENV).
#   PYTHON  the interpreter to build it from, 3.11 to 3.13
#   MPI     mpich or openmpi, or nothing to use the MPI that is already installed
#   TESTS   the tests or benchmarks to run, by default all

PYTHON ?= python3
VENV ?= .venv
MPI ?= mpich

export PATH := $(abspath $(VENV))/bin:$(PATH)
comma := ,

.PHONY: demo test lint bench clean
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-demo
	env mpiexec -n 2 python examples/demo.py

test: $(VENV)/has-test
	$(VENV)/bin/pytest $(TESTS)

lint: $(VENV)/has-test $(VENV)/has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy examples

# The collectives are measured beside both MPIs, which cannot share an environment.
bench: $(VENV)/has-bench
	$(MAKE) MPI=openmpi VENV=$(VENV)-openmpi $(VENV)-openmpi/has-demo
	mkdir -p benchmarks/results
	$(VENV)/bin/pytest $(or $(TESTS),benchmarks) --benchmark-quiet --benchmark-json benchmarks/results/latest.json

clean:
	rm -rf $(VENV) $(VENV)-openmpi build dist *.egg-info

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

# The demo needs no extra but MPI.
$(VENV)/has-%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install --quiet --editable ".$(call bracketed,$(MPI) $(filter-out demo,$*))"
	touch $@

bracketed = $(if $(strip $1),[$(subst $() ,$(comma),$(strip $1))])

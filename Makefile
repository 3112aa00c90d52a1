PYTHON ?= python3
PYTEST = .venv/bin/pytest
# Add flags like this: make findings ARGS="--mech-cache -n 2"
ARGS ?=

.PHONY: page findings all-findings report papers test slow-tests rehearse test-3.14 lint

# The quickest claim comes first. Untrained twins would load every model again, and pytest's last search for unraisable
# exceptions takes seconds.
TOUR = $(addprefix hypotheses/, graphs/test_attention_graphs.py circuits/test_indirect_object.py \
	comparison/test_comparison_addresses.py)

findings: .venv/installed
	@$(PYTEST) $(TOUR) -q -m "tour and not mech_alternative" --mech-controls -k "not untrained" -p no:unraisableexception $(ARGS)

page: .venv/installed
	.venv/bin/python -m mechtest.report.page reports

all-findings: .venv/installed
	$(PYTEST) hypotheses -q -m "not mech_alternative" $(ARGS)

PAPERS = hypotheses/comparison hypotheses/graphs
OTHERS = hypotheses $(PAPERS:%=--ignore=%) --ignore=hypotheses/mechanisms
RUN = $(PYTEST) -q --mech-cache $(ARGS)
CONFIRM = $(RUN) --mech-confirm --mech-controls
MAIN = not mech_alternative
FAMILIES = gpt2,pythia-160m,gpt-neo-125m,SmolLM2-135M-Instruct
IN_SCOPE = gpt2-medium,pythia-70m,pythia-410m,modular-addition

# A run fails where a claim passes under its `must_fail`, and the report is there to say so. So make goes on.
report: papers
	-$(RUN) $(OTHERS) -m "$(MAIN)" -k "not models_converge" --mech-models $(FAMILIES) --mech-report .shards/families
	-$(RUN) $(OTHERS) -m "$(MAIN) and mech_in_scope" --mech-models $(IN_SCOPE) --mech-report .shards/in-scope
	-$(RUN) $(OTHERS) -m "$(MAIN) and (both_kinds or mech_in_scope)" --mech-models masked --mech-report .shards/masked
	-$(RUN) $(OTHERS) -k "backup or models_converge" --mech-controls --mech-models catalogue --mech-report .shards/sides
	-$(RUN) hypotheses/mechanisms -k planted --mech-controls --mech-models mechanisms --mech-report .shards/planted
	-$(CONFIRM) $(OTHERS) -m "mech_sealed and not closed_set and mech_in_scope" --mech-models $(FAMILIES),$(IN_SCOPE),masked --mech-report .shards/confirmed-in-scope
	-$(CONFIRM) $(OTHERS) -m "mech_sealed and not closed_set and not mech_in_scope and $(MAIN)" --mech-models $(FAMILIES) --mech-report .shards/confirmed-families
	-$(CONFIRM) $(OTHERS) -m "mech_sealed and both_kinds and not mech_in_scope" --mech-models masked --mech-report .shards/confirmed-masked
	-$(CONFIRM) $(OTHERS) -m "mech_sealed and $(MAIN)" -k "not gpt2-large or mech_in_scope" --mech-models unseen --mech-report .shards/confirmed-unseen
	-$(CONFIRM) hypotheses/mechanisms -m mech_sealed --mech-models catalogue,SmolLM2-360M-Instruct --mech-report .shards/confirmed-mechanisms
	.venv/bin/mechtest report .shards/* -o reports
	.venv/bin/python -m mechtest.report.catalogue reports > docs/catalogue.md

papers: .venv/installed
	$(RUN) $(PAPERS) -m "$(MAIN)" --mech-controls --mech-models small,SmolLM2-1.7B-Instruct --mech-report .shards/papers
	$(CONFIRM) $(PAPERS) -m mech_sealed --mech-models small,SmolLM2-1.7B-Instruct --mech-report .shards/confirmed-papers

# Two workers, and the programs that they start, would fight over threads.
test slow-tests rehearse test-3.14: export OMP_NUM_THREADS = 1

test: .venv/installed
	$(PYTEST) -q -n 2 --dist loadfile -m "not slow" --max-warnings 0 $(ARGS)

slow-tests: .venv/installed
	$(PYTEST) -q -n 2 --maxschedchunk 1 -m "slow and not rehearsal" $(ARGS)

rehearse: .venv/installed
	$(PYTEST) -q -n 2 --maxschedchunk 1 -m rehearsal $(ARGS)

# The plugin reads frames and bytecode, which change with Python. This needs micromamba.
test-3.14: .venv-3.14/installed
	.venv-3.14/bin/pytest -q -n 2 --dist loadfile -m "not slow" tests/plugin $(ARGS)

.venv-3.14/installed: pyproject.toml
	micromamba create -q -y -p ./.venv-3.14 -c conda-forge python=3.14 'pytorch=*=cpu*' pip
	grep -E '^(pytest|transformer|hypothesis|ruff)' constraints.txt > .venv-3.14/constraints.txt
	.venv-3.14/bin/pip install -q -c .venv-3.14/constraints.txt -e . pytest-rerunfailures ruff
	touch $@

# The page's main tests also run in Firefox. This needs micromamba.
.venv-firefox/installed:
	micromamba create -q -y -p ./.venv-firefox -c conda-forge firefox geckodriver
	touch $@

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install -q -c constraints.txt torch
	.venv/bin/pip install -q -c constraints.txt -e ".[dev]"
	# One test needs it. Installed beside pytest, it would shuffle them all.
	.venv/bin/pip install -q -c constraints.txt --no-deps --upgrade --target .venv/aside pytest-randomly
	# A few tests need it. transformers would import it in every run, which takes seconds.
	.venv/bin/pip install -q -c constraints.txt --no-deps --upgrade --target .venv/torchao torchao
	touch $@

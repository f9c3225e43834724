PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The workers fill the cores already, and threads that wait by spinning would slow them.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4
# With this, each process that a test starts would compile its Python again.
unexport PYTHONDONTWRITEBYTECODE
# It runs apart from the other laws, since it has a number of terms of its own.
SOUNDNESS := tests/verification/test_soundness.py
# These train whole models, start processes or run peers.
SLOW := $(addprefix tests/, test_dependencies.py test_docs.py test_released.py test_sklearn.py test_without_jax.py \
	cli/test_cli.py circuits/test_circuits.py $(addprefix certificates/test_, commands.py forest_certificates.py) \
	training/test_scaling.py patching/test_inside.py layers/test_transformer.py \
	$(addprefix formats/test_, decoders.py from_torch.py pretrained.py pretrained_heads.py) tasks/test_language.py \
	$(addprefix serve/test_, page.py service.py) \
	$(addprefix model/test_, importing.py mlflow.py models.py) \
	$(addprefix review/test_, claims.py cleaning.py drift_and_compare.py explaining_claims.py \
		explaining_trees.py findings.py gates.py guarantees.py privacy.py proofs.py \
		long_tables.py prompt_scores.py report_faults.py score_columns.py weak_slices.py) \
	$(addprefix tasks/test_, many_series.py records.py table_answers.py table_networks.py \
		table_roles.py table_sql.py))
EXAMPLES ?= 30
TERMS ?= 5000
MUTATIONS ?= 10000

.PHONY: demo test test-slow test-install fuzz lint docs peers

demo: $(VENV)/.product
	$(BIN)/glassfold demo

test: $(VENV)/.test
	GLASSFOLD_UNOPTIMISED=1 $(PYTEST) -m "not law" --dist loadfile $(addprefix --ignore ,$(SLOW))

# All the other tests: the slow files, and the laws over random terms.
test-slow: $(VENV)/.test
	GLASSFOLD_UNOPTIMISED=1 $(PYTEST) -m "not law" --dist loadfile $(SLOW)
	$(PYTEST) -m law --ignore $(SOUNDNESS)
	$(PYTEST) $(SOUNDNESS) --maxschedchunk 1

# The wheel in fresh environments: the README's commands, and the newest and oldest dependencies.
test-install: $(BIN)/uv
	.ci/install $(BIN)/uv

# The laws and the parsers on new random cases: TERMS for soundness, MUTATIONS for
# certificates, and EXAMPLES for each other. From 10 EXAMPLES, each random table gets 40 models and claims.
fuzz: $(VENV)/.test
	GLASSFOLD_UNSEEDED=1 GLASSFOLD_TERMS=$(TERMS) $(PYTEST) $(SOUNDNESS) --maxschedchunk 1
	GLASSFOLD_UNSEEDED=1 GLASSFOLD_EXAMPLES=$(EXAMPLES) GLASSFOLD_MUTATIONS=$(MUTATIONS) \
		$(PYTEST) -m law --ignore $(SOUNDNESS)

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. Its search needs a server, such as `mkdocs serve`.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# The libraries whose models are imported, and others that some tests and the benchmarks compare with.
peers: $(VENV)/.product
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q "captum>=0.9" onnxscript "transformers>=4.45" "fairlearn>=0.12"
	$(BIN)/pip install -q "xgboost-cpu>=3; sys_platform != 'darwin'" "xgboost>=3; sys_platform == 'darwin'" \
		"lightgbm>=4" "catboost>=1.2" skl2onnx onnxmltools category_encoders playwright
	$(BIN)/pip install -q mlflow-skinny duckdb "psycopg[binary]" "dask[dataframe,distributed]"

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "glassfold needs Python 3.11 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q uv

$(VENV)/.product: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.docs: $(VENV)/.%: $(VENV)/.product
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@

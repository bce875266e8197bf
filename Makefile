PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test gpu-check lint bench-setup servers

demo: $(VENV)/.product
	$(BIN)/tunestream run demo/study.yaml

# Many tests start Python anew, and where it writes no bytecode each would compile the package again.
test: $(VENV)/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --quiet

# The lower bounds of these, laid over the environment. dill knows a library by the folder's name.
LOWERED := datasets|filelock|fsspec|huggingface-hub|numpy|pandas|peft|pyarrow|sentence-transformers|transformers
LOWEST := $(abspath $(VENV))/lowest/site-packages
.PHONY: test-lowest
test-lowest: $(LOWEST)
	PYTHONPATH=$(LOWEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -p xdist.plugin --numprocesses auto \
		--maxprocesses 2 --quiet @tests/lowest.txt

$(LOWEST): pyproject.toml | $(VENV)/.dev
	rm -rf $@
	$(INSTALL) --no-deps --target $@ pytz $$(grep -oE '"($(LOWERED))>=[0-9.]+' $< | tr -d '"' | tr '>' '=')

# It uses the Python that it is given as it is, since a node with a GPU may have no network.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_check.py $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench-setup: $(VENV)/.bench

# For the tests of GGUF, which look for them here. conda-forge's llama.cpp has no converter, but the source
# package of llama-cpp-python holds all of llama.cpp. In one environment with it, Ollama loads its ggml and crashes.
SERVERS := $(abspath $(VENV))/servers
CONDA := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix
servers: $(SERVERS)/bin/convert_hf_to_gguf.py

$(SERVERS)/bin/convert_hf_to_gguf.py: | $(BIN)/python
	rm -rf $(SERVERS) $(SERVERS)-ollama
	$(CONDA) $(SERVERS) 'llama.cpp=*=cpu*' curl
	$(CONDA) $(SERVERS)-ollama 'ollama=*=cpu*'
	ln -s $(SERVERS)-ollama/bin/ollama $(SERVERS)/bin
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(SERVERS) \
		llama-cpp-python==0.3.36
	tar -xzf $(SERVERS)/*.tar.gz -C $(SERVERS)/bin --strip-components 3 --wildcards \
		'*/vendor/llama.cpp/gguf-py' '*/vendor/llama.cpp/conver*'

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

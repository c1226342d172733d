PYTHON ?= python3
BIN := .venv/bin
RACE ?= --compile tuned foldwise
GUARANTEES := cuda update evaluation resume faults streams stopping secrets

.PHONY: demo test test-gpu lint docs

demo: .venv/.installed
	$(BIN)/torchrun --standalone train.py -C cfg_digits --fold 0

test: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 -m "not slow"

# With the machine's own Python and torch. pip runs only if something is missing.
test-gpu:
	@$(PYTHON) -c "import torch; torch.cuda.is_available() or exit('torch finds no GPU.')"
	$(PYTHON) -c "import cv2, matplotlib, orjson, pandas, psutil, pynvml, sklearn, tensorboard, timm, transformers, xdist" 2>/dev/null \
		|| $(PYTHON) -m pip install -q -r requirements.txt psutil pytest-xdist transformers
	FOLDWISE_TEST_GPUS=$$($(PYTHON) -c "import torch; print(torch.cuda.device_count())") PYTHONPATH="$(CURDIR):$$PYTHONPATH" \
		$(PYTHON) -m pytest -q -n auto --maxprocesses 12 $(GUARANTEES:%=tests/test_%.py); \
	tested=$$?; $(PYTHON) benchmarks/speed/compare.py --rounds 5 $(RACE) && exit $$tested

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python -c "from foldwise.config.help import options_page; print(options_page(), end='')" > docs/options.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-dev: requirements.txt pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.installed

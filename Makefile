PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
VENV ?= .venv
EXTRAS ?= dev
COCO ?= datasets/coco
ASSETS ?= $(POSENET_TEST_ASSETS)
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)
RELEASES := $(VENV)/ultralytics-releases
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: install releases test test-all lint demo coco bench gpu-check

install: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c '' 2>/dev/null || { echo "$(PYTHON) was not found. Install it with 'uv python install $(PYTHON_VERSION)' or from python.org, or set PYTHON=PATH." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml | $(BIN)/python
	@$(BIN)/python -c 'import sys; sys.exit(sys.version_info < ($(subst .,$(shell echo ,),$(PYTHON_VERSION))))' || { echo "$(VENV) has a Python older than $(PYTHON_VERSION). Remove it, and run make again." >&2; exit 1; }
	$(BIN)/python -m pip install --editable ".[$(EXTRAS)]"
	touch $@

# Earlier releases of Ultralytics, each in a separate directory. Tests compare with their files and metrics.
releases: $(INSTALLED) $(addprefix $(RELEASES)/,8.2.50 8.3.0 8.4.0 8.4.120 8.4.190)

$(RELEASES)/%: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ ultralytics==$* $(if $(filter 8.2.%,$*),dill)

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-all: $(INSTALLED)
	$(PYTEST)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(INSTALLED)
	$(BIN)/python train.py model=yolov8_plus scale=n data=synthetic_easy term=pull imgsz=96 epochs=5 \
		average.batch_norm_momentum=0.1 out=$(DEMO)
	$(BIN)/python evaluate.py ckpt=$(DEMO)/best.pt out=$(DEMO)/checkpoint
	$(BIN)/python export.py ckpt=$(DEMO)/best.pt
	$(BIN)/python evaluate.py ckpt=$(DEMO)/best.onnx out=$(DEMO)/export
	@echo "Predictions on unseen images: $(DEMO)/export/predictions.png"

bench:
	$(MAKE) install EXTRAS=bench
	$(BIN)/python benchmarks/speed.py "$(ASSETS)" $(OPTIONS)

# With no install step, so that it also runs in an environment that already has the packages.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(if $(filter file,$(origin PYTHON)),python3,$(PYTHON))) \
		benchmarks/gpu_check --assets="$(ASSETS)" $(OPTIONS)

coco: $(INSTALLED)
	$(BIN)/posenet download root="$(COCO)"

VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin
# An environment that another Python made is replaced.
FRESH := $(if $(wildcard $(BIN)/python$(VERSION)),,--clear)
PEER := build/openvino-gpt2-medium

.PHONY: install run test lint protos wheel lock bench drill

install: .venv/installed

.venv/installed: .python-version pyproject.toml requirements.lock
	$(PYTHON) -m venv $(FRESH) .venv
	$(BIN)/pip install --constraint requirements.lock --editable '.[dev]'
	touch $@

run: install
	$(BIN)/affectserve serve

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/buf lint protos

protos: install
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=protos --grpc_python_out=protos \
		--plugin=$(BIN)/protoc-gen-mypy --mypy_out=protos \
		--plugin=$(BIN)/protoc-gen-mypy_grpc --mypy_grpc_out=protos protos/affect/v1/*.proto

wheel: install
	rm -rf build/lib dist
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

lock:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

bench: .venv/peers $(PEER)/openvino_model.xml
	$(BIN)/affectserve bench

# llama.cpp is built here, for this processor.
.venv/peers: .venv/installed
	CMAKE_ARGS=-DGGML_NATIVE=ON $(BIN)/pip install --constraint requirements.lock --no-binary llama-cpp-python --editable '.[peers]'
	touch $@

drill: install
	$(BIN)/pytest tests/test_accounts.py
	$(BIN)/affectserve drill

# OpenVINO's own converter needs an older transformers, so it gets an environment of its own.
# It does not use torchvision, which fails to import beside a CPU build of torch.
$(PEER)/openvino_model.xml:
	$(PYTHON) -m venv build/converter
	build/converter/bin/pip install torch==2.15.0 optimum-intel==2.4.1 nncf==3.5.0 openvino==2026.5.1
	build/converter/bin/pip uninstall --yes torchvision
	build/converter/bin/optimum-cli export openvino --model openai-community/gpt2-medium \
		--task text-generation-with-past --weight-format int8 $(PEER)
	rm -r build/converter

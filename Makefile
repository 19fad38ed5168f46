PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
export PYTHONPATH := $(CURDIR):$(CURDIR)/examples
export SEED

.PHONY: train test lint plot mutants methods overestimation transfer arcade bench parity units vectorization

train: .venv/ready
	$(BIN)/python ddqn.py --double --env CartPole-v1

# The five files of the reference work alone. With the lab, this installs its extras too.
test: .venv/ready $(if $(wildcard ddqn_lab),.venv/ready-games .venv/ready-atari .venv/ready-plot .venv/ready-tensorboard)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --hypothesis-seed=$(SEED)

lint: .venv/ready-lint .venv/ready-atari
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

plot: .venv/ready-plot
	$(BIN)/python -m ddqn_lab.plot runs

# Each study prints its tables, and rewrites what docs/ shows of them. ONLY=name runs one part.
mutants: .venv/ready-mutants .venv/ready-plot
	$(BIN)/python experiments/$@.py $(ONLY)

methods overestimation transfer vectorization: .venv/ready-plot .venv/ready-box2d .venv/ready-games
	$(BIN)/python experiments/$@.py $(ONLY)

arcade bench parity units: .venv-peers/ready
	.venv-peers/bin/python experiments/$@.py $(ONLY)

.venv/ready: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -r requirements.txt
	touch $@

.venv/ready-%: .venv/ready pyproject.toml
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

.venv-peers/ready: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q -r requirements.txt -e ".[peers,atari,games,plot]"
	touch $@

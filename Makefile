PYTHON ?= $(shell command -v python3.11 || command -v python3)
PROFILE ?= laptop
OUT ?= reports/local/$(PROFILE)
EXPERIMENTS := table1 table1b table3 ablation calib-ablation costs shots shot-rules standalone heterogeneity add-ons
WITH_RIVALS := rivals names fcil fcil-target fcil-quantity
STUDIES := onboarding one-round fedtpg
BIN := .venv/bin
TORCH := auto
TORCH_INDEX := https://download.pytorch.org/whl/cpu

# Values reach the shell quoted and unexpanded, so a path may hold any character.
unexport DATA DATASET METHODS SEEDS SET RESULTS OUT RAY JOBS PLUGIN OURS TUNED
quote = '$(subst ','\'',$(1))'
option = $(if $(value $(2)),$(1)=$(call quote,$(value $(2))))
# If the splitting fails, ffscil refuses the empty setting, and does not run without them.
SET_OPTIONS = $(if $(value SET),$(shell $(PYTHON) -I benchmarks/ffscil/cli/make_settings.py $(call quote,$(value SET)) \
	|| echo --set=))
REFERENCE_OPTION = $(if $(filter 1,$(REFERENCE)),--reference)
OPTIONS = --profile $(call quote,$(PROFILE)) $(call option,--data,DATA) $(call option,--dataset,DATASET) \
	$(call option,--methods,METHODS) $(call option,--seeds,SEEDS) $(call option,--results,RESULTS) \
	$(call option,--plugin,PLUGIN) $(call option,--ours,OURS) $(call option,--tuned,TUNED) $(REFERENCE_OPTION) \
	$(SET_OPTIONS) $(if $(filter 1,$(WANDB)),--wandb)
FOLDER = $(if $(filter file,$(origin OUT)),$(OUT),$(value OUT))

.PHONY: gpu-check help install cpu-torch demo sites-demo all-tables audit test test-quick test-hub lint reports paper $(EXPERIMENTS) $(WITH_RIVALS) $(STUDIES)
.NOTPARALLEL:

help:
	@echo "make demo          install, and print Table 1 on the bundled digits"
	@echo "make table1        Table 1(a); likewise: $(filter-out table1,$(EXPERIMENTS))"
	@echo "make all-tables    all of those, and the audit"
	@echo "make rivals        the methods that Table 1 lacks; on many-shot tasks: $(filter fcil%,$(WITH_RIVALS))"
	@echo "make names         methods with and without class names, on CLIP"
	@echo "make onboarding    a companion study; likewise: $(filter-out onboarding,$(STUDIES))"
	@echo "    with PROFILE= METHODS= SEEDS= DATA= DATASET= SET= RESULTS= OUT= JOBS= RAY= WANDB=1"
	@echo "    and, to set your method beside the reference runs: PLUGIN= REFERENCE=1 OURS= TUNED="
	@echo "make sites-demo    a real server and three sites on this machine; SMALL=1 needs no pretrained weights"
	@echo "make install       install alone; TORCH=cpu or TORCH=default overrides the choice of torch's wheels"
	@echo "make reports       rebuild reports/reference from results/reference"
	@echo "make paper         run the tutorial's method, and compile the example paper of reports/paper about it"
	@echo "make test          the tests that need no network; make test-quick: without the slow ones"
	@echo "make test-hub      the tests with pretrained weights"
	@echo "make gpu-check     test and time this machine's GPU, and write one file that you can send us"
	@echo "make lint          ruff, mypy and the layers of imports"

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	@$(MAKE) --no-print-directory cpu-torch
	$(BIN)/pip install --editable '.[dev]'
	touch $@

# On Linux the default torch brings gigabytes of CUDA libraries. Without a GPU, the CPU-only wheels go in first if their
# index answers. Their dependencies, and torch itself if anything here fails, come with the install that follows.
# pip may know other sources too, so the check reads the first line: the version that it would choose.
cpu-torch:
	@case $(call quote,$(TORCH)) in \
	  default) exit 0 ;; \
	  cpu) ;; \
	  auto) if [ "$$(uname)" != Linux ] || nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then exit 0; fi ;; \
	  *) echo "TORCH must be auto, cpu or default." >&2; exit 2 ;; \
	esac; \
	if $(BIN)/pip show --quiet torch 2>/dev/null; then exit 0; fi; \
	index=--index-url=$(call quote,$(TORCH_INDEX)); \
	if $(BIN)/pip index versions torch "$$index" --retries 0 --timeout 5 2>/dev/null | head -n 1 | grep -q '+cpu' && \
	  $(BIN)/pip install --no-deps "$$index" torch torchvision; then \
	  echo "Installed the CPU-only torch. To use a GPU later, delete .venv and run: make install TORCH=default"; \
	else \
	  echo "The CPU-only torch cannot be had from" $(call quote,$(TORCH_INDEX))", so the default one is installed."; \
	fi

demo: PROFILE = demo
demo: table1

# The runs that finished are reported even if another failed (exit code 1), but not after a mistake in the command (2).
$(EXPERIMENTS) $(WITH_RIVALS) $(STUDIES): .venv/installed
	@$(BIN)/ffscil sweep $@ $(OPTIONS) $(call option,--jobs,JOBS) $(call option,--ray,RAY) >/dev/null; \
	code=$$?; \
	if [ $$code -le 1 ]; then $(BIN)/ffscil report $@ $(OPTIONS) --out $(call quote,$(FOLDER)/$@) || code=$$?; fi; \
	exit $$code

sites-demo: .venv/installed
	@$(BIN)/pip show --quiet flwr 2>/dev/null || $(BIN)/pip install --editable '.[flower]'
	@$(BIN)/python benchmarks/scripts/sites_demo.py $(if $(filter 1,$(SMALL)),--small)

audit: .venv/installed
	@$(BIN)/ffscil $(call option,--plugin,PLUGIN) audit $(call option,--results,RESULTS) $(REFERENCE_OPTION) \
	  $(call option,--data,DATA) --out $(call quote,$(FOLDER)/audit)

# Every report of the stored records. .gitignore says which of their files are committed.
reports: export FFSCIL_DATA =
reports: OUT = reports/reference
reports: SHARED = --set federation.few_shot_images=shared
reports: REPORT = $(BIN)/ffscil report --profile laptop --results results/reference
reports: .venv/installed
	@for name in table1 table1b ablation shot-rules calib-ablation rivals names fcil onboarding one-round; do \
	  $(REPORT) $$name --out $(call quote,$(FOLDER))/$$name >/dev/null || exit; \
	done
	@for name in table1 costs; do \
	  $(REPORT) $$name $(SHARED) --out $(call quote,$(FOLDER))/$$name-shared >/dev/null || exit; \
	done
	@$(REPORT) results/reference/later-tasks.toml --out $(call quote,$(FOLDER)/later-tasks) >/dev/null
	@$(REPORT) add-ons --methods fed-ncm,fed3r,fed-calib --out $(call quote,$(FOLDER)/add-ons) >/dev/null
	@$(REPORT) standalone --dataset cifar100 --out $(call quote,$(FOLDER)/standalone) >/dev/null
	@$(BIN)/ffscil report table1 --profile desk $(SHARED) \
	  --methods uopp,fed-dualp,fed-ncm,fed3r,teen,fed-calib,fed-ncm-lora,fed-calib-lora \
	  --results results/reference --out $(call quote,$(FOLDER)/desk) >/dev/null
	@$(BIN)/ffscil report names --profile desk --methods fed-ncm,fed-calib,zero-shot,fed-calib-names \
	  --results results/reference --out $(call quote,$(FOLDER)/names-desk) >/dev/null
	@$(BIN)/ffscil report fedtpg --profile paper --results results/reference --out $(call quote,$(FOLDER)/fedtpg) >/dev/null
	@for name in vit-b vit-b-lora uopp-paper; do \
	  $(BIN)/ffscil report results/reference/$$name.toml --profile paper --results results/reference \
	    --out $(call quote,$(FOLDER))/$$name >/dev/null || exit; \
	done
	@$(BIN)/ffscil audit --results results/reference --out $(call quote,$(FOLDER)/audit) >/dev/null
	@$(BIN)/ffscil audit --results results/reference/other-sets --out $(call quote,$(FOLDER)/other-sets) >/dev/null

# The plug-in is cut from the tutorial, so that the paper is about the very method that its reader writes.
paper: PAPER = $(call quote,$(FOLDER)/paper)
paper: WITH = $(OPTIONS) --plugin $(PAPER)/centred.py --ours centred --reference
paper: .venv/installed
	@mkdir -p $(PAPER) && cp reports/paper/paper.tex $(PAPER)
	@awk '/Save this as `centred.py`/ {found = 1} found && /^```$$/ {exit} copy {print} found && /^```python/ {copy = 1}' \
	  docs/tutorial.md >$(PAPER)/centred.py
	@$(BIN)/ffscil sweep reports/paper/experiments.toml $(WITH) >/dev/null
	@$(BIN)/ffscil report reports/paper/experiments.toml $(WITH) --out $(PAPER)/report >/dev/null
	@$(BIN)/python tests/support/tex.py $(PAPER)/paper.tex

all-tables: $(EXPERIMENTS) audit

test: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: .venv/installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not hub and not slow"

test-hub: .venv/installed
	$(BIN)/pytest -m hub

gpu-check: .venv/installed
	@$(BIN)/python benchmarks/scripts/gpu_check.py reports/local/gpu-check.txt

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

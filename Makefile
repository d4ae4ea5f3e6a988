# `make help` lists the targets and their variables.

export GOTOOLCHAIN := go1.27.3
export CGO_ENABLED := 1
# Programs then hold no path of this machine, and all checkouts share Go's build cache.
export GOFLAGS := $(filter-out -trimpath,$(shell go env GOFLAGS 2>/dev/null)) -trimpath
# go-nvml wraps every function that NVIDIA has deprecated, with a warning for each.
QUIET := -Wno-deprecated-declarations
export CGO_CFLAGS := $(filter-out $(QUIET),$(or $(CGO_CFLAGS),-O2 -g)) $(QUIET)

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-builtin-rules --no-print-directory
.DELETE_ON_ERROR:
.PHONY: build demo install uninstall dist test test-gpu test-dist test-clients test-harnesses test-manifests soak bench bench-programs lint lint-go lint-python generate toolkit kernels fatbins cuda-env clean help FORCE

export DEVICE := auto
# The property tests' seed; 0 takes a new one each time.
export RAPID_SEED ?= 1
PACKAGES := ./...
DIST := .build/dist

# Each tool installs itself on first use, in a folder named for its version.
GOLANGCI_VERSION := v2.15.0
NFPM_VERSION := v2.48.0
RUFF_VERSION := 0.17.8
MYPY_VERSION := 2.5.0
PYCAPNP_VERSION := 2.0.0
NODE_VERSION := 22
TOOLS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/llmd/tools
GOLANGCI := $(TOOLS)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
NFPM := $(TOOLS)/nfpm-$(NFPM_VERSION)/nfpm
VENV := $(TOOLS)/ruff-$(RUFF_VERSION)-mypy-$(MYPY_VERSION)
PYCAPNP := $(TOOLS)/pycapnp-$(PYCAPNP_VERSION)
CONDA = $(or $(firstword $(shell type -P micromamba mamba conda)),$(error Node comes from conda-forge; install micromamba, mamba or conda))
checksum = $(firstword $(shell cat $1 | cksum))
CLIENTS := $(TOOLS)/clients-node$(NODE_VERSION)-$(call checksum,packaging/clients/requirements.txt packaging/clients/package.json)
HARNESSES := $(TOOLS)/harnesses-$(call checksum,packaging/clients/harnesses/requirements.txt)

# The toolkit's compiler, headers and driver stub; all empty where there is none.
TOOLKIT := $(if $(filter cpu,$(DEVICE)),,$(shell CUDA_HOME='$(CUDA_HOME)' packaging/cuda-toolkit.sh find))
NVCC := $(word 1,$(TOOLKIT))
NO_TOOLKIT := $(if $(filter cpu,$(DEVICE)),DEVICE is cpu,no CUDA toolkit was found; `make toolkit` installs one)

# The project's cuda.h comes first: it adapts CUDA 13's header for gorgonia.org/cu.
CUDA_ENV := CGO_CFLAGS='"-I$(CURDIR)/kernels/driver/include" -I$(word 2,$(TOOLKIT)) $(CGO_CFLAGS)' \
	CGO_LDFLAGS='-L$(word 3,$(TOOLKIT)) $(CGO_LDFLAGS)'

build: $(if $(NVCC),kernels) ## build the programs into bin/
	go build -o bin/ ./daemon/cmd/llmd ./engine/cmd/llmd-cpu
	go build -o bin/llmctl ./ctl
ifdef NVCC
	$(CUDA_ENV) go build -tags cuda -o bin/ ./engine/cmd/llmd-cuda
else
	@echo 'llmd-cuda is left out$(if $(wildcard bin/llmd-cuda), (the one in bin/ is from an earlier build)): $(NO_TOOLKIT)'
endif

demo: ## build, then stream an answer from a small model through a private daemon
	@CUDA_HOME='$(CUDA_HOME)' packaging/cuda-toolkit.sh ensure
	@$(MAKE) build
	@packaging/demo.sh

# It builds only where nothing is built, because root's PATH seldom has Go.
install: $(if $(wildcard bin/llmd),,build) ## install what is in bin/, with units and manuals (PREFIX=/usr/local, DESTDIR=)
	@packaging/install.sh

uninstall: ## remove what install put under PREFIX
	@packaging/install.sh --remove

dist: build $(NFPM) ## make a .deb, an .rpm and a tarball in .build/dist (VERSION= names them)
	$(if $(NVCC)$(filter cpu,$(DEVICE)),,$(error the packages would have no llmd-cuda: $(NO_TOOLKIT)))
	@packaging/package/build.sh $(NFPM) $(DIST)

test: ## run every test that needs no GPU (PACKAGES=./daemon/... narrows it)
	@packaging/with-test-model.sh go test -race -count=1 -timeout=30m $(PACKAGES)

GPU_TEST = $(CUDA_ENV) packaging/with-test-model.sh go test -tags cuda -count=1 -p=1 -timeout=30m ./kernels/... ./engine/backend/cuda/...

test-gpu: kernels ## run the kernel tests on a card, natively and as an sm_80 card would
	$(GPU_TEST)
	$(if $(filter 80,$(CUDA_PTX)),LLMD_CUDA_ARCH=80 $(GPU_TEST),@echo 'The sm_80 run is left out: CUDA_ARCHS has no 80')

test-dist: dist $(PYCAPNP)/capnp ## use the packages, a fresh clone, the units and the examples as a user would
	@PYTHONPATH=$(PYCAPNP) packaging/with-test-model.sh packaging/check/run.sh $(DIST)

PYTEST = packaging/with-test-model.sh $1/bin/pytest --quiet -p no:cacheprovider $(PYTEST_FLAGS)

test-clients: build $(CLIENTS)/installed ## run OpenAI's and Anthropic's own clients against the real model
	@PATH="$(CLIENTS)/node/bin:$$PATH" NODE_PATH=$(CLIENTS)/node_modules $(call PYTEST,$(CLIENTS)) packaging/clients --ignore=packaging/clients/harnesses

test-harnesses: build $(HARNESSES)/installed ## run lm-eval and guidellm against the real model (installs 6 GB)
	@$(call PYTEST,$(HARNESSES)) packaging/clients/harnesses

test-manifests: ## check the Kubernetes manifests against their projects' types and schemas
	go -C packaging/kubernetes/validate test -count=1 .

soak: ## run 100,000 mixed requests through swaps, cancels and 200 worker kills
	go test -count=1 -timeout=90m -v -run TestSoak ./daemon/e2e -soak.requests=100000 -soak.kills=200

bench: bench-programs ## measure speed against the targets (BENCH= picks rows; BENCH_FLAGS= compares cases of your own)
	@bin/bench $(BENCH_FLAGS)

bench-programs: build ## put all that bench runs into bin/, to carry to a machine without Go
	go build -o bin/ ./kernels/simd/cmd/membw ./packaging/bench
ifdef NVCC
	$(CUDA_ENV) go test -tags cuda -c -o bin/cuda.test ./kernels/cuda
endif

generate: ## regenerate the Go code of the schemas (needs capnp)
	go build -o .build/tools/ capnproto.org/go/capnp/v3/capnpc-go
	PATH="$(CURDIR)/.build/tools:$$PATH" go generate ./...

toolkit: ## install a CUDA toolkit under ~/.cache/llmd, without root
	@packaging/cuda-toolkit.sh install

cuda-env: ## print the variables that plain `go build -tags cuda` needs, for eval
	$(if $(NVCC),,$(error $(NO_TOOLKIT)))
	$(info export GOTOOLCHAIN=$(GOTOOLCHAIN) GOFLAGS='$(GOFLAGS)' $(CUDA_ENV))
	@:

clean: ## remove what was built; models and the toolkit stay
	rm -rf bin .build $(FATBIN_DIR)/*.fatbin

# Kernels. NAME.fatbin holds the machine code, and NAME.compute_NN.fatbin one version of the PTX,
# so that the worker can make a newer card run an older card's code.

CUDA_ARCHS ?= 80 89 90a $(if $(NVCC),$(patsubst sm_%,%,$(filter sm_120,$(shell $(NVCC) --list-gpu-code))))
comma := ,
ARCHS := $(sort $(patsubst sm_%,%,$(subst $(comma), ,$(CUDA_ARCHS))))
CUDA_PTX ?= $(filter 80 89,$(ARCHS))

# No --compress-mode: drivers before 550 cannot read what it writes.
NVCC_FLAGS := -std=c++17 -O3 -fatbin -Xfatbin=-compress-all $(NVCCFLAGS)
FATBIN_DIR := kernels/cuda/fatbin
MODULES := $(patsubst kernels/cuda/%.cu,$(FATBIN_DIR)/%,$(wildcard kernels/cuda/*.cu))
FATBINS := $(MODULES:=.fatbin) $(foreach ptx,$(CUDA_PTX),$(MODULES:=.compute_$(ptx).fatbin))

# nvcc lists the headers that each fatbin was made from. One that has no list depends on them all.
HEADER_LISTS := .build/headers
LIST_HEADERS = -MMD -MP -MF $(HEADER_LISTS)/$(@F).d
LISTED := $(patsubst $(HEADER_LISTS)/%.d,$(FATBIN_DIR)/%,$(wildcard $(HEADER_LISTS)/*.d))
$(filter-out $(LISTED),$(FATBINS)): $(wildcard kernels/cuda/*.cuh)
include $(wildcard $(HEADER_LISTS)/*.d)

kernels: ## compile the CUDA kernels (CUDA_ARCHS=89 narrows it to one card)
	$(if $(NVCC),,$(error $(NO_TOOLKIT)))
	@rm -f $(filter-out $(FATBINS),$(wildcard $(FATBIN_DIR)/*.fatbin))
	@$(MAKE) $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) fatbins

fatbins: $(FATBINS)
	@:

$(FATBIN_DIR)/%.fatbin: kernels/cuda/%.cu .build/nvcc-command
	@echo 'nvcc $< ($(ARCHS:%=sm_%))'
	@$(NVCC) $(NVCC_FLAGS) $(LIST_HEADERS) $(foreach a,$(ARCHS),-gencode=arch=compute_$a,code=sm_$a) -o $@ $<

$(FATBIN_DIR)/%.compute_80.fatbin: kernels/cuda/%.cu .build/nvcc-command
	@$(NVCC) $(NVCC_FLAGS) $(LIST_HEADERS) -gencode=arch=compute_80,code=compute_80 -o $@ $<

$(FATBIN_DIR)/%.compute_89.fatbin: kernels/cuda/%.cu .build/nvcc-command
	@$(NVCC) $(NVCC_FLAGS) $(LIST_HEADERS) -gencode=arch=compute_89,code=compute_89 -o $@ $<

# Its date moves only when the compiler, its flags or the architectures change.
.build/nvcc-command: FORCE
	@mkdir -p $(HEADER_LISTS) $(FATBIN_DIR)
	@command="$$($(NVCC) --version) $(NVCC_FLAGS) $(ARCHS)"; [[ -f $@ && $$(<$@) == "$$command" ]] || echo "$$command" >$@

# Linters and tools.

PYTHON_FILES = $(shell find * -name '*.py' -not -name 'test_*')

lint: lint-go lint-python ## run gofmt, go vet, golangci-lint, ruff and mypy

lint-go: $(GOLANGCI) $(if $(NVCC),kernels)
	@unformatted=$$("$$(go env GOROOT)/bin/gofmt" -l .); [[ -z $$unformatted ]] || { echo "Run gofmt -w on:" $$unformatted; exit 1; }
	go vet ./...
	$(GOLANGCI) run ./...
ifdef NVCC
	$(CUDA_ENV) go vet -tags cuda ./kernels/... ./engine/...
	$(CUDA_ENV) $(GOLANGCI) run --build-tags cuda ./kernels/... ./engine/...
else
	@echo 'The CUDA code is left out: $(NO_TOOLKIT)'
endif

# mypy takes a folder at a time, because scripts in different folders share names.
lint-python: $(VENV)/bin/mypy
	$(VENV)/bin/ruff check .
	for folder in $(sort $(dir $(PYTHON_FILES))); do $(VENV)/bin/mypy $$(find $$folder -maxdepth 1 -name '*.py' -not -name 'test_*'); done

$(GOLANGCI):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

$(NFPM):
	GOBIN=$(@D) go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION)

$(PYCAPNP)/capnp: | $(VENV)/bin/mypy
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --target $(@D) pycapnp==$(PYCAPNP_VERSION)

$(CLIENTS)/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r packaging/clients/requirements.txt
	cp packaging/clients/package.json $(@D)
	$(CONDA) create --yes --quiet --prefix $(@D)/node --override-channels --channel conda-forge nodejs=$(NODE_VERSION) >/dev/null
	PATH="$(@D)/node/bin:$$PATH" npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund --loglevel=error
	@touch $@

$(HARNESSES)/installed:
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r packaging/clients/harnesses/requirements.txt
	@touch $@

$(VENV)/bin/mypy:
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check ruff==$(RUFF_VERSION) mypy==$(MYPY_VERSION)

help: ## show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo 'DEVICE=cpu leaves CUDA out of any of them. CUDA_HOME chooses a toolkit.'

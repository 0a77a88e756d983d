export PATH := $(CURDIR)/.tools/conda/bin:$(CURDIR)/.tools/python/bin:$(PATH)
# make test-cluster KUBERNETES=1.30 runs another version than 1.34. So does every other target with a cluster.
export MIGFIT_KUBERNETES ?= $(KUBERNETES)

MIGFIT := $(or $(CARGO_TARGET_DIR),target)/debug/migfit
SCRIPTS := .ci/run tests/cluster/build-released tests/cluster/cluster tests/cluster/fetch-tools tests/cluster/*.sh \
	tests/copy-dependencies tests/demo tests/fuzz/instrument tests/fuzz/run tests/gpu/prepare tests/package
GPU_KIT ?= $(or $(CARGO_TARGET_DIR),target)/test-gpu
PYTHON ?= python3
RENDER := helm template migfit charts/migfit --namespace migfit-system --kube-version 1.34.0
# A thread for each test: the harness limits how many clusters are up at once.
CLUSTER_TESTS := cargo test --workspace --locked --test cluster -- --ignored --test-threads 64
# Each of these runs dozens of pods, which takes too much of CI's time.
SLOW_TESTS := a_short_run a_mixed_queue of_forty_jobs

.PHONY: build build-tests demo demo-down test test-unit test-frameworks test-cluster test-release test-slow \
	test-helm-3 test-upgrade test-package test-kueue test-gpu test-gpu-prepare test-gpu-simulated chaos fuzz bench lint generate

build:
	cargo build --workspace --locked

# The programs too. After `build`, the tests would compile again each dependency to which they add a feature.
build-tests:
	cargo build --workspace --locked --lib --bins --tests

# make demo KEEP=1 leaves the cluster up.
demo:
	@tests/cluster/cluster check
	@$(MAKE) --no-print-directory build
	@tests/demo $(if $(KEEP),--keep)

demo-down:
	@tests/cluster/cluster down

test: test-unit test-frameworks test-gpu-simulated test-cluster

test-unit: build-tests
	tests/cluster/fetch-tools pynvml
	tests/cluster/fetch-tools chart
	cargo test --workspace --locked

test-frameworks: build-tests
	tests/cluster/fetch-tools frameworks
	MIGFIT=$(MIGFIT) python3 -m unittest discover --start-directory tests/frameworks

# On a real GPU. A prepared folder is run as it is, so that neither Rust nor a network is needed.
test-gpu:
	@if [ -e $(GPU_KIT)/migfit ]; then \
		echo "Running what was prepared in $(GPU_KIT). After a change, run make test-gpu-prepare again."; \
		$(PYTHON) $(GPU_KIT)/run.py; \
	elif command -v nvidia-smi >/dev/null; then \
		cargo build --locked --bin migfit && $(PYTHON) tests/gpu/run.py --migfit $(MIGFIT); \
	else \
		echo "There is no nvidia-smi here, so nothing can be checked." >&2; exit 1; \
	fi

# make test-gpu-prepare JAX='jax[cuda13]' PYTORCH= chooses the packages, or leaves one out.
test-gpu-prepare:
	cargo build --release --locked --bin migfit
	PYTHON=$(PYTHON) tests/gpu/prepare $(or $(CARGO_TARGET_DIR),target)/release/migfit $(GPU_KIT)

test-gpu-simulated: build-tests
	tests/cluster/fetch-tools pynvml
	tests/cluster/fetch-tools frameworks
	MIGFIT=$(MIGFIT) python3 -m unittest discover --start-directory tests/gpu

# make test-cluster ONLY=webhook runs the tests with that in their name.
test-cluster: build-tests
	@if tests/cluster/cluster check; then \
		tests/cluster/fetch-tools cluster && tests/cluster/fetch-tools chart && \
		$(CLUSTER_TESTS) --skip a_long_run --skip bench_ --skip with_helm_3 --skip upgrade:: \
			$(or $(ONLY),$(addprefix --skip ,$(SLOW_TESTS))); \
	elif [ -n "$$CI" ]; then \
		echo "In CI the cluster tests must run." >&2; exit 1; \
	else \
		echo "SKIPPED: the cluster tests." >&2; \
	fi

# What `test` leaves for the time of a release.
test-release: test-slow test-helm-3 test-upgrade test-package

test-slow: build-tests
	tests/cluster/cluster check
	$(CLUSTER_TESTS) $(SLOW_TESTS)

test-helm-3: build-tests
	tests/cluster/cluster check
	tests/cluster/fetch-tools helm-3
	$(CLUSTER_TESTS) with_helm_3

test-upgrade: build-tests
	tests/cluster/cluster check
	tests/cluster/build-released
	$(CLUSTER_TESTS) upgrade::

# make test-kueue KUEUE=FOLDER uses the program kueue and the CRDs in that folder, in place of the stand-in.
test-kueue: build-tests
	@[ -x "$(KUEUE)/kueue" ] || { echo "Set KUEUE to a folder with the program kueue and its CRDs." >&2; exit 1; }
	tests/cluster/cluster check
	MIGFIT_KUEUE="$$(realpath "$(KUEUE)")" $(CLUSTER_TESTS) --nocapture kueue::

test-package: build
	tests/cluster/fetch-tools lint
	tests/package

# make chaos SEED=7 picks other faults and pods.
chaos: build-tests
	tests/cluster/cluster check
	$(CLUSTER_TESTS) --nocapture a_long_run

# make fuzz ONLY=shell FUZZ_SECONDS=600
fuzz:
	cargo clippy --example fuzzer --features fuzz --locked -- --deny warnings
	tests/fuzz/run $(ONLY)

bench:
	cargo build --release --workspace --locked --lib --bins --test cluster
	cargo test --release --workspace --locked --lib --test cluster -- --ignored --nocapture --test-threads 1 bench_
	tests/cluster/fetch-tools frameworks
	python3 benches/probe_start.py .tools/frameworks/*/bin/python

lint: build-tests
	tests/cluster/fetch-tools lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --all-features --locked -- --deny warnings
	ruff check benches scripts src tests
	ruff format --check benches scripts src tests
	PYTHONPATH=.tools/python python3 -m mypy --strict --ignore-missing-imports benches scripts src/agent/metering/probe
	PYTHONPATH=.tools/python python3 -m mypy --strict --ignore-missing-imports --no-site-packages tests/gpu
	shellcheck --external-sources $(SCRIPTS)
	actionlint
	cargo deny --locked check licenses bans sources
	helm lint --strict --kube-version 1.34.0 charts/migfit
	@$(MIGFIT) crds | diff -u charts/migfit/files/crds.yaml - || { echo "Run make generate." >&2; exit 1; }
	@$(RENDER) | diff -uB deploy/migfit.yaml - || { echo "Run make generate." >&2; exit 1; }

generate: build
	tests/cluster/fetch-tools lint
	$(MIGFIT) crds >charts/migfit/files/crds.yaml
	$(RENDER) >deploy/migfit.yaml

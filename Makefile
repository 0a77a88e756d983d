export PATH := $(CURDIR)/.tools/conda/bin:$(CURDIR)/.tools/python/bin:$(PATH)

MIGFIT := $(or $(CARGO_TARGET_DIR),target)/debug/migfit
SCRIPTS := .ci/run tests/cluster/cluster tests/cluster/fetch-tools tests/cluster/*.sh tests/demo tests/fuzz/instrument tests/fuzz/run tests/package
RENDER := helm template migfit charts/migfit --namespace migfit-system --kube-version 1.34.0

.PHONY: build demo demo-down test test-unit test-frameworks test-cluster test-package chaos fuzz bench lint generate

build:
	cargo build --workspace --locked

# make demo KEEP=1 leaves the cluster up.
demo:
	@tests/cluster/cluster check
	@$(MAKE) --no-print-directory build
	@tests/demo $(if $(KEEP),--keep)

demo-down:
	@tests/cluster/cluster down

test: test-unit test-frameworks test-cluster

test-unit: build
	tests/cluster/fetch-tools pynvml
	tests/cluster/fetch-tools chart
	cargo test --workspace --locked

test-frameworks: build
	tests/cluster/fetch-tools frameworks
	MIGFIT=$(MIGFIT) python3 -m unittest discover --start-directory tests/frameworks

# make test-cluster ONLY=webhook runs the tests with that in their name.
test-cluster: build
	@if tests/cluster/cluster check; then \
		tests/cluster/fetch-tools cluster && tests/cluster/fetch-tools chart && \
		cargo test --workspace --locked --test cluster -- --ignored --test-threads 3 --skip a_long_run --skip bench_ $(ONLY); \
	elif [ -n "$$CI" ]; then \
		echo "In CI the cluster tests must run." >&2; exit 1; \
	else \
		echo "SKIPPED: the cluster tests." >&2; \
	fi

test-package: build
	tests/cluster/fetch-tools lint
	tests/package

# make chaos SEED=7 picks other faults and pods.
chaos: build
	tests/cluster/cluster check
	cargo test --workspace --locked --test cluster -- --ignored --nocapture a_long_run

# make fuzz ONLY=shell FUZZ_SECONDS=600
fuzz:
	cargo clippy --example fuzzer --features fuzz --locked -- --deny warnings
	tests/fuzz/run $(ONLY)

bench:
	cargo build --release --workspace --locked --lib --bins --test cluster
	cargo test --release --workspace --locked --lib --test cluster -- --ignored --nocapture --test-threads 1 bench_
	tests/cluster/fetch-tools frameworks
	python3 benches/probe_start.py .tools/frameworks/*/bin/python

lint: build
	tests/cluster/fetch-tools lint
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- --deny warnings
	ruff check benches scripts src tests
	ruff format --check benches scripts src tests
	PYTHONPATH=.tools/python python3 -m mypy --strict --ignore-missing-imports benches scripts src/agent/metering/probe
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

# make demo   a real one-node Kubernetes with gpudra on a simulated machine; STAY=1 keeps it up, MACHINE= picks another
# make test   everything; or one of lint, test-unit, test-api, test-e2e and test-packages, where ONLY= picks tests by name
# make bench  how soon faults show, from a release build

export GPUDRA_TEST_TOOLS ?= $(abspath $(or $(CARGO_TARGET_DIR),target)/tools)
export GPUDRA_TEST_BIN := $(abspath $(or $(CARGO_TARGET_DIR),target)/debug)
export PATH := $(GPUDRA_TEST_TOOLS)/bin:$(PATH)

# Cargo builds as the caller, and only the test binary runs as root, beside a cluster of its own.
CLUSTER_TEST = cargo test --workspace --locked --config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/with-cluster"]'

ALL_GATES = DRADeviceTaints=true,DRAPartitionableDevices=true,DRAConsumableCapacity=true,ResourceHealthStatus=true,DRAExtendedResource=true
# Counters without consumable capacity, under which shares are laid out differently.
COUNTER_GATES = DRADeviceTaints=true,DRAPartitionableDevices=true

.NOTPARALLEL:
.PHONY: demo bench test lint test-unit test-api test-e2e test-packages ready-for-demo ready-for-test

demo: ready-for-demo
	@scripts/with-cluster scripts/demo

bench: ready-for-demo
	cargo build --workspace --locked --release
	UP_TO=api GPUDRA_TEST_BIN=$(GPUDRA_TEST_BIN:debug=release) scripts/with-cluster gpudra-bench 3 10

test: lint test-unit test-api test-e2e test-packages

lint: ready-for-test
	cargo fmt --check
	cargo clippy --workspace --locked --all-targets -- -D warnings
	shellcheck --external-sources scripts/* .ci/run
	helm lint --strict --kube-version 1.34.3 deploy/helm/gpudra
	promtool test rules tests/alerts.yaml

test-unit: ready-for-test
	cargo test --workspace --locked -- $(ONLY)
	cargo test --workspace --locked --test real_nvml -- --ignored $(ONLY)

test-api: ready-for-test
	UP_TO=control-plane $(CLUSTER_TEST) --test api -- --ignored --test-threads 3 $(ONLY)
	UP_TO=control-plane GATES=$(COUNTER_GATES) $(CLUSTER_TEST) --test api_counters -- --ignored --test-threads 3 $(ONLY)
	UP_TO=control-plane GATES=$(ALL_GATES) $(CLUSTER_TEST) --test api_all_gates -- --ignored --test-threads 3 $(ONLY)
	UP_TO=api scripts/with-cluster gpudra-bench 1 1

test-e2e: ready-for-test
	$(CLUSTER_TEST) --test chart -- --ignored --test-threads 1 $(ONLY)
	GATES=$(ALL_GATES) $(CLUSTER_TEST) --test chart_all_gates -- --ignored --test-threads 1 $(ONLY)

test-packages: ready-for-test
	scripts/check-packages

ready-for-demo ready-for-test: ready-for-%:
	@scripts/check-prerequisites $*
	@scripts/fetch-tools $*
	cargo build --workspace --locked

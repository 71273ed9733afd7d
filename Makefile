# One set of build flags for every target, so that they share the build cache.
export CGO_ENABLED := 0
export GOFLAGS := -trimpath -buildvcs=false
# Property tests try the same cases each time, unless you give another seed.
export RAPID_SEED ?= 1
export PATH := $(CURDIR)/bin/tools:$(PATH)

STAMP := wherry.dev/wherry/internal/version
# The second line is the version of the built-in kubectl.
LDFLAGS := -s -w \
	-X k8s.io/component-base/version.gitVersion=$(shell go list -m -f "{{.Version}}" k8s.io/kubectl | sed s/^v0/v1/)+wherry \
	-X $(STAMP).tag=$(shell git describe --tags --always 2>/dev/null || echo devel) \
	-X $(STAMP).commit=$(shell git rev-parse HEAD 2>/dev/null || echo unknown) \
	-X $(STAMP).treeState=$(if $(shell git status --porcelain 2>/dev/null),dirty,clean)

# Network and end-to-end tests make namespaces, which takes root.
TEST := go test -vet=off -exec $(CURDIR)/hack/as-root
CORPUS ?= ../shared/corpus
ARCHES ?= amd64 arm64
ACCEL ?= tcg
FAULTS ?= 200
SEED ?= 1

.PHONY: help build wherry run test test-unit test-e2e test-soak test-vm chaos release generate verify lint tools bench bench-idle bench-scale bench-churn compat

help: ## List the targets.
	@sed -n 's/^\([a-z0-9-]*\):.*## /\1\t/p' Makefile | expand -t 13

build: ## Build bin/wherry and bin/wherry-cloud.
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/...

wherry: ## Build only bin/wherry, which spares compiling the clouds' SDKs.
	go build -ldflags '$(LDFLAGS)' -o bin/ ./cmd/wherry

run: wherry ## Start a cluster with a sample on it, installing Docker if it is missing.
	hack/run

test: test-unit test-e2e ## Install what the tests need, and run them all.

test-unit: ## Run the tests that need no built binary.
	hack/install lab providers
	$(TEST) $$(go list ./... | grep -v /test/e2e)

test-e2e: wherry ## Run the built binary on lab hosts with real Docker.
	hack/install lab clients firewalls
	WHERRY_BINARY=$(CURDIR)/bin/wherry $(TEST) -count=1 -timeout=15m -parallel=4 ./test/e2e

test-soak: wherry ## Run the long tests, such as 500 pods under random kills. Takes about seven minutes.
	hack/install lab clients
	WHERRY_BINARY=$(CURDIR)/bin/wherry $(TEST) -tags soak -count=1 -timeout=40m -v -run 'ChurnWithKills|ByTheHundred|SendsNoEvents' ./test/e2e

chaos: wherry ## Fail three servers under load, FAULTS times, and check that nothing is lost. Takes about 16 minutes.
	hack/install lab clients
	WHERRY_BINARY=$(CURDIR)/bin/wherry $(TEST) -count=1 -timeout=0 -v -run Chaos ./test/e2e -args -faults=$(FAULTS) -seed=$(SEED)

test-vm: ## Test in Debian guests under QEMU what lab hosts cannot: the .deb, and machine pools. Not part of test.
	hack/install vm lab providers
	$(MAKE) release ARCHES=amd64
	for suite in trixie bookworm; do hack/as-root env SUITE=$$suite hack/guest-image bin/guests/$$suite || exit; done
	hack/as-root hack/guest-image bin/guests/cloud cloud-init curl sudo
	$(TEST) -tags vm -count=1 -timeout=120m -v ./test/vm -args -accel=$(ACCEL)

release: ## Build static binaries, .deb and .rpm packages, and checksums in bin/release.
	LDFLAGS='$(LDFLAGS)' hack/release $(ARCHES)

bench: wherry ## Measure Wherry and upstream Kubernetes side by side, and draw docs/performance.svg. Takes 20 minutes.
	hack/install lab clients upstream
	go run -exec hack/as-root ./test/bench compare

bench-idle: wherry ## Measure both systems over a quarter of an hour of doing nothing.
	hack/install lab upstream
	go run -exec hack/as-root ./test/bench idle

bench-scale: wherry ## Measure 500 simulated nodes and 2,000 Services, and a tenth of each. Takes up to 40 minutes.
	hack/install lab upstream
	go run -exec hack/as-root ./test/bench scale binding endpoints

bench-churn: wherry ## Show what an hour of making and deleting things leaves in memory. Takes 135 minutes.
	hack/install lab
	go run -exec hack/as-root ./test/bench churn

compat: ## Compare verdicts and stored objects with upstream's, for CORPUS and for generated objects.
	hack/install lab upstream
	$(TEST) -tags upstream -count=1 -timeout=30m -v ./test/compat -args -corpus=$(abspath $(CORPUS))

tools:
	go build -C hack/tools -o $(CURDIR)/bin/tools/ tool

generate: tools ## Write the generated files.
	hack/generate

verify: generate ## Check that generated files and module files are current.
	git diff --exit-code --stat -- '*/zz_generated.*' config/crd
	go mod tidy -diff

lint: tools ## Run golangci-lint and go vet.
	golangci-lint run
	go vet ./...

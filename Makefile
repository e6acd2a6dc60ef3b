# make              build
# make install      install under PREFIX (default /usr/local), staged in DESTDIR if that is set
# make uninstall    remove what `make install` put there
# make panel        build the Cockpit panel; plain `make` does so too if Node.js is there, unless PANEL=no
# make deb          build a Debian package
# make demo         compare a stock network, a bypass network and the host's, on a throwaway host
# make demo-cluster show containers on two throwaway hosts reaching each other
# make test         run the unit and end-to-end tests; ARGS go to pytest
# make test-kernels run the compliance suite and more on other kernels and under SELinux; LANES picks some
# make bench        run the benchmark; ARGS=--help lists its parts
# make lint         run the formatters' checks and the linters
#
# Each says which tools it lacks, and installs them.
# PROFILE=dev takes the debug build in place of the optimised one.

SHELL := bash
.SHELLFLAGS := -o pipefail -c
MAKEFLAGS += --no-print-directory

PREFIX ?= /usr/local
PROFILE ?= release
PANEL ?= auto
LANES ?= 6.12 6.1 selinux
CARGO_TARGET_DIR ?= target
OUT = $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
GENERATED = $(OUT)/generated
HELPER = $(OUT)/bypassd-sockmap

# All that is installed, one file a line: mode, source, destination. With `link` for a mode, the source is
# what the link points to. With `panel`, the file is left out unless the Cockpit panel has been built.
# With `system:` before the mode, it is part of the root helper, and left out unless that is built and for all users.
# contrib/install explains each @DIR@, and also fills them in inside sources named *.in.
# Files go in from the top and out from the bottom, so the drop-in, which switches the rest on, stays last.
define FILES
755  $(OUT)/bypassd                       @LIBEXECDIR@/bypassd/bypassd
755  $(OUT)/bypassd-keeper                @LIBEXECDIR@/bypassd/bypassd-keeper
755  $(OUT)/bypass-hook                   @LIBEXECDIR@/bypassd/bypass-hook
755  $(OUT)/bypass                        @LIBEXECDIR@/bypassd/plugins/bypass
755  $(OUT)/rootlessport                  @LIBEXECDIR@/bypassd/helpers/rootlessport
755  $(OUT)/bypassctl                     @BINDIR@/bypassctl
644  $(GENERATED)/bypassctl.1             @DATADIR@/man/man1/bypassctl.1
644  $(GENERATED)/bypassctl-status.1      @DATADIR@/man/man1/bypassctl-status.1
644  $(GENERATED)/bypassctl-connections.1 @DATADIR@/man/man1/bypassctl-connections.1
644  $(GENERATED)/bypassctl-publish.1     @DATADIR@/man/man1/bypassctl-publish.1
644  $(GENERATED)/bypassctl-unpublish.1   @DATADIR@/man/man1/bypassctl-unpublish.1
644  $(GENERATED)/bypassctl-log.1         @DATADIR@/man/man1/bypassctl-log.1
644  $(GENERATED)/bypassctl-policy.1      @DATADIR@/man/man1/bypassctl-policy.1
644  $(GENERATED)/bypassctl-nodes-rekey.1 @DATADIR@/man/man1/bypassctl-nodes-rekey.1
644  $(GENERATED)/bypassctl-nodes-remove.1 @DATADIR@/man/man1/bypassctl-nodes-remove.1
644  $(GENERATED)/bypassctl-ca.1 @DATADIR@/man/man1/bypassctl-ca.1
644  $(GENERATED)/bypassctl-capture.1 @DATADIR@/man/man1/bypassctl-capture.1
644  $(GENERATED)/bypassctl-nodes.1       @DATADIR@/man/man1/bypassctl-nodes.1
644  $(GENERATED)/bypassctl-endpoints.1   @DATADIR@/man/man1/bypassctl-endpoints.1
644  $(GENERATED)/bypassctl-monitor.1     @DATADIR@/man/man1/bypassctl-monitor.1
644  $(GENERATED)/bypassctl-top.1         @DATADIR@/man/man1/bypassctl-top.1
644  $(GENERATED)/bypassctl-explain.1     @DATADIR@/man/man1/bypassctl-explain.1
644  $(GENERATED)/bypassctl-set-mode.1    @DATADIR@/man/man1/bypassctl-set-mode.1
644  $(GENERATED)/bypassctl-metrics.1     @DATADIR@/man/man1/bypassctl-metrics.1
644  $(GENERATED)/bypassctl-doctor.1      @DATADIR@/man/man1/bypassctl-doctor.1
644  $(GENERATED)/bypassctl-default.1     @DATADIR@/man/man1/bypassctl-default.1
644  $(GENERATED)/bypassctl.bash          @XDGDIR@/bash-completion/completions/bypassctl
644  $(GENERATED)/bypassctl.fish          @XDGDIR@/fish/vendor_completions.d/bypassctl.fish
644  $(GENERATED)/_bypassctl              @XDGDIR@/zsh/site-functions/_bypassctl
644  contrib/systemd/bypassd-keeper.service.in @UNITDIR@/bypassd-keeper.service
644  contrib/systemd/bypassd.service.in   @UNITDIR@/bypassd.service
644  contrib/systemd/bypassd.socket       @UNITDIR@/bypassd.socket
link ../bypassd.socket                    @UNITDIR@/sockets.target.wants/bypassd.socket
644  contrib/systemd/bypassd-metrics.service.in @UNITDIR@/bypassd-metrics.service
644  contrib/systemd/bypassd-metrics.socket @UNITDIR@/bypassd-metrics.socket
644  contrib/systemd/bypassd-rejoin.service @UNITDIR@/bypassd-rejoin.service
link ../bypassd-rejoin.service            @UNITDIR@/default.target.wants/bypassd-rejoin.service
644  dbus/io.bypassd.Bypass1.service      @XDGDIR@/dbus-1/services/io.bypassd.Bypass1.service
644  dbus/io.bypassd.Bypass1.xml          @XDGDIR@/dbus-1/interfaces/io.bypassd.Bypass1.xml
644  contrib/apparmor/bypassd.in          @DATADIR@/bypassd/apparmor.d/bypassd
644  contrib/fail2ban/bypassd.conf.in     @DATADIR@/bypassd/fail2ban/bypassd.conf
644  contrib/hooks.d/bypassd.json.in      @DATADIR@/bypassd/hooks.d/bypassd.json
panel $(CARGO_TARGET_DIR)/cockpit/index.css      @XDGDIR@/cockpit/bypassd/index.css
panel $(CARGO_TARGET_DIR)/cockpit/index.html     @XDGDIR@/cockpit/bypassd/index.html
panel $(CARGO_TARGET_DIR)/cockpit/index.js       @XDGDIR@/cockpit/bypassd/index.js
panel $(CARGO_TARGET_DIR)/cockpit/licences.txt   @XDGDIR@/cockpit/bypassd/licences.txt
panel $(CARGO_TARGET_DIR)/cockpit/manifest.json  @XDGDIR@/cockpit/bypassd/manifest.json
system:755 $(HELPER)                                  @LIBEXECDIR@/bypassd/bypassd-sockmap
system:644 contrib/sockmap/bypassd-sockmap.service.in @SYSTEMUNITDIR@/bypassd-sockmap.service
system:644 contrib/sockmap/bypassd-sockmap.socket     @SYSTEMUNITDIR@/bypassd-sockmap.socket
644  containers.conf.d/50-bypass.conf.in  @CONFDIR@/containers/containers.conf.d/50-bypass.conf
endef
export FILES HELPER PREFIX DESTDIR PROFILE PANEL CARGO_TARGET_DIR

SOURCES := Cargo.toml Cargo.lock $(shell find $(wildcard src crates plugin dbus contrib/sockmap) -type f)
HAS_CLANG = $(shell contrib/setup --has-clang && echo yes)

VENV = $(CARGO_TARGET_DIR)/venv
tracked = git ls-files -z --cached --others --exclude-standard $(1) | xargs -0

# Runs a command while the testbed's images are built. In a pipe, both stay in the foreground and take a Ctrl-C.
beside_images = contrib/as-root true && contrib/as-root contrib/testbed/testbed images | $(1)

.PHONY: all panel deb install uninstall demo demo-cluster bench test test-kernels lint clean

all: $(OUT)/.built
	@test -f "$(HELPER)" || echo "The helper for local=sockmap is left out: it needs clang. Install that, and run make again."
	@contrib/cockpit/build "$(PANEL)"

panel:
	@contrib/cockpit/build yes

deb:
	@contrib/setup deb
	@$(MAKE) -s all PANEL=yes
	@contrib/as-builder contrib/packaging/make-deb "$(OUT)"

# The stamp lets `sudo make install` go without cargo. It is dated before the build, so an edit meanwhile counts.
$(OUT)/.built: $(SOURCES) $(if $(wildcard $(HELPER)),,$(if $(HAS_CLANG),$(HELPER)))
	@contrib/setup build
	@contrib/as-builder sh -c 'mkdir -p "$(OUT)" && touch "$@.$$$$" && trap "rm -f $@.$$$$" EXIT && \
		$(if $(HAS_CLANG),cargo build --workspace,rm -f "$(HELPER)" && cargo build) --profile "$(PROFILE)" && \
		"$(OUT)/bypassctl" internal-generate "$(GENERATED)" && mv "$@.$$$$" "$@"'

# Clang has been installed since the last build.
$(HELPER):

install: all
	@contrib/install install

uninstall:
	@contrib/install uninstall

demo demo-cluster: export TESTBED_APPS = tools
bench: export TESTBED_APPS = bench
demo demo-cluster bench: PANEL = no
demo demo-cluster bench:
	@contrib/setup build testbed bench $(if $(filter bench,$@),sockmap)
	@$(call beside_images,$(MAKE) -s all)
	@contrib/as-root python3 -B contrib/bench/$(subst -,_,$@).py $(ARGS)

test:
	@contrib/setup build sockmap testbed test deb
	@$(call beside_images,$(MAKE) -s all PANEL=yes)
	@contrib/run-tests $(ARGS)

test-kernels:
	@contrib/setup build testbed vm test
	@$(call beside_images,$(MAKE) -s all PANEL=no)
	@LANES="$(LANES)" contrib/run-kernel-tests $(ARGS)

lint:
	@contrib/setup build sockmap lint panel
	contrib/as-builder cargo fmt --all --check
	contrib/as-builder rustfmt --check --edition 2024 fuzz/targets/*.rs
	$(call tracked) grep -lsE '^#!.*\b(ba)?sh$$' | xargs shellcheck --external-sources --check-sourced
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(call tracked,'*.py' ':!tests') $(VENV)/bin/mypy
	contrib/as-builder python3 -B contrib/check_imports.py
	contrib/as-builder npm --prefix contrib/cockpit run --silent lint
	contrib/as-builder cargo clippy --workspace --all-targets -- -D warnings

clean:
	@contrib/as-builder cargo clean

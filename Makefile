# make              build
# make install      install under PREFIX (default /usr/local), staged in DESTDIR if that is set
# make uninstall    remove what `make install` put there
#
# PROFILE=dev takes the debug build in place of the optimised one.

PREFIX ?= /usr/local
PROFILE ?= release
CARGO_TARGET_DIR ?= target
OUT = $(CARGO_TARGET_DIR)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))

# All that is installed, one file a line: mode, source, destination. With `link` for a mode, the source is
# what the link points to. contrib/install explains each @DIR@, and also fills them in inside sources named *.in.
# Files go in from the top and out from the bottom, so the drop-in, which switches the rest on, stays last.
define FILES
755  $(OUT)/bypassd                       @LIBEXECDIR@/bypassd/bypassd
755  $(OUT)/bypass-hook                   @LIBEXECDIR@/bypassd/bypass-hook
755  $(OUT)/bypass                        @LIBEXECDIR@/bypassd/plugins/bypass
755  $(OUT)/rootlessport                  @LIBEXECDIR@/bypassd/helpers/rootlessport
644  contrib/systemd/bypassd.service.in   @UNITDIR@/bypassd.service
644  contrib/systemd/bypassd.socket       @UNITDIR@/bypassd.socket
link ../bypassd.socket                    @UNITDIR@/sockets.target.wants/bypassd.socket
644  contrib/hooks.d/bypassd.json.in      @DATADIR@/bypassd/hooks.d/bypassd.json
644  containers.conf.d/50-bypass.conf.in  @CONFDIR@/containers/containers.conf.d/50-bypass.conf
endef
export FILES PREFIX DESTDIR PROFILE CARGO_TARGET_DIR

SOURCES := Cargo.toml Cargo.lock $(shell find $(wildcard src plugin dbus) -type f)

.PHONY: all install uninstall clean

all: $(OUT)/.built

# The stamp lets `sudo make install` go without cargo. It is dated before the build, so an edit meanwhile counts.
$(OUT)/.built: $(SOURCES)
	@contrib/setup build
	@contrib/as-builder sh -c 'mkdir -p "$(OUT)" && touch "$@.$$$$" && trap "rm -f $@.$$$$" EXIT && \
		cargo build --profile "$(PROFILE)" && mv "$@.$$$$" "$@"'

install: all
	@contrib/install install

uninstall:
	@contrib/install uninstall

clean:
	@contrib/as-builder cargo clean

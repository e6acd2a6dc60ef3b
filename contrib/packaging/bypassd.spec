# UNTESTED: this builds with Debian's `rpmbuild --nodeps`, but its package has never been installed.
# docs/packages.md says how to build it. cargo and npm need the network.

%global debug_package %{nil}

Name:           bypassd
Version:        0.1.0
Release:        1%{?dist}
Summary:        Host-speed TCP for rootless Podman containers
# Ours, and those of the crates and npm packages that are built in.
License:        Apache-2.0 AND MIT AND 0BSD
Source0:        %{name}-%{version}.tar.gz

BuildRequires:  cargo >= 1.88
BuildRequires:  clang
BuildRequires:  gcc
BuildRequires:  make
BuildRequires:  npm
BuildRequires:  pkgconfig(libseccomp)
Requires:       netavark
Requires:       podman >= 5:5.0
Requires:       systemd >= 254
Requires(post):   coreutils systemd util-linux
Requires(postun): coreutils systemd util-linux
Recommends:     aardvark-dns
Suggests:       cockpit

%description
bypassd adds the network driver "bypass" to rootless Podman. Containers on
such a network get sockets of the host's in place of their own, so their TCP
connections pass no user-space network stack or proxy.

%prep
%autosetup

%build
make PANEL=yes

%install
HOME=/nonexistent make install DESTDIR=%{buildroot} PREFIX=%{_prefix} PANEL=yes

# The file list comes from what `make install` staged. The * is for manual pages, which rpmbuild compresses later.
find %{buildroot} -path '%{buildroot}/etc/*' -type f -printf '%%%%config(noreplace) /%%P\n' \
  -o -path '*/share/man/*' -type f -printf '/%%P*\n' \
  -o -type d -name bypassd -printf '/%%P\n' -prune \
  -o ! -type d -printf '/%%P\n' >files.list

# rpmbuild expands macros in these files too, hence the doubled percent signs.
contrib/packaging/session-functions %{buildroot} | sed 's/%%/&&/g' | tee post.sh >postun.sh
echo 'each_session activate || :; refresh_helper' >>post.sh
echo '[ "$1" != 0 ] || { removal_notice; each_session deactivate; stop_helper; }' >>postun.sh

%post -p /bin/bash -f post.sh

%postun -p /bin/bash -f postun.sh

%files -f files.list
%license LICENSE
%doc docs/*.md

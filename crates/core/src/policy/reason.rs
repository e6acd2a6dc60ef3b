//! Why something was not switched. These lists feed logs, counters, `bypassctl` and the manual.

use serde::{Deserialize, Serialize};

macro_rules! reasons {
    ($(#[$doc:meta])* $kind:ident { $($variant:ident $name:literal $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $kind {
            $(#[doc = $text] #[serde(rename = $name)] $variant,)*
        }

        impl $kind {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// The stable name, for programs.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// A clause for people.
            pub fn text(self) -> &'static str {
                match self { $(Self::$variant => $text,)* }
            }
        }
    };
}

reasons! {
    /// Why one connection stays on the bridge, is relayed or is refused.
    /// Saved counters are indexed by position: add new reasons at the end.
    Reason {
        Mode "mode" "the mode does not switch this direction",
        Loopback "loopback" "the destination is inside the container",
        LinkLocal "link-local" "the address is link-local",
        NotUnicast "not-unicast" "the address is not that of one host",
        PodmanNetwork "podman-network" "the address is on a Podman network",
        HostAddress "host-address" "the address is the host's own",
        Internal "internal" "the network has no way out",
        Excluded "excluded" "the address is in the network's exclude option",
        OwnRoute "own-route" "the container's routes do not send it through a bypass network",
        OwnFirewall "own-firewall" "the container has firewall, IPsec or traffic control rules of its own",
        PodmanRoute "podman-route" "the routes in Podman's rootless namespace do not send it to the host",
        PodmanFirewall "podman-firewall" "Podman's rootless namespace has rules that are not netavark's",
        HostRoute "host-route" "the host has no single interface that leads there",
        NestedNamespace "nested-namespace" "the socket belongs to another network namespace",
        SocketOption "socket-option" "the socket has an option that cannot be carried over",
        SharedSocket "shared-socket" "another process holds the same socket",
        Epoll "epoll" "the socket's epoll registration cannot be carried over",
        LocalClient "local-client" "the client runs on the host itself",
        Family "family" "the container does not listen for the client's address family",
        Unsupervised "unsupervised" "the server's accept calls are not supervised",
        NoListener "no-listener" "nothing in the container listens on the port",
        Restart "restart" "the daemon was restarting",
        Limit "limit" "a limit was reached, or the host ran out of descriptors or ports",
        Unreadable "unreadable" "the kernel did not let the daemon inspect the program or its network",
        NoNode "no-node" "no live node of the cluster has the address",
        NoContainer "no-container" "the other node has no container with the address",
        Neighbour "neighbour" "the other container is not known to take pairs on the port",
        Unproven "unproven" "the bridge did not let the connection through at once",
        BoundPort "bound-port" "the program bound a port before it connected to a neighbour",
        Landlock "landlock" "the program's Landlock rules may forbid it, so the kernel decides",
        Pasta "pasta" "pasta's or slirp4netns's options give the address another meaning",
        Pin "pin" "the host's routing could choose another interface than the one that a pinned socket keeps",
        Selinux "selinux" "the SELinux policy does not let the daemon make a socket with the container's label",
        UserNamespace "user-namespace" "the host does not let the daemon make the user namespace that a pair needs",
        Direct "direct" "under accept=direct, the daemon could not replace the listener, or the client cannot go straight to it",
        Udp "udp" "UDP is always relayed",
        HostPort "host-port" "only a sealed socket may go to the host's loopback, so the relay for host_ports takes it",
        Policy "policy" "the network's policy, or the container's, does not allow it",
        Dns "dns" "under a policy, port 53 leads to the policy's own resolver",
        Unsealed "unsealed" "under a policy only sealed sockets are switched, and this container's are pinned",
        Proxy "proxy" "it has to go through the network's proxy",
        Inspect "inspect" "it is for a server whose connections the network inspects",
        Tunnel "tunnel" "one of the two containers cannot take a switched connection now, so it takes the tunnel",
    }
}

reasons! {
    /// Why a whole container runs unswitched.
    Unsupervised {
        OptedOut "opted-out" "it has the annotation io.bypassd.mode=off",
        ModeOff "mode-off" "its networks had mode=off when it started; restart it to apply another mode",
        Internal "internal" "its networks have no way out",
        OwnListener "own-listener" "its seccomp profile has a listener of its own",
        Profile "profile" "its seccomp profile cannot be extended without weakening it",
        Kernel "kernel" "the kernel lacks a feature; the daemon's log names it",
        NoHook "no-hook" "it joined the network after it started, or Podman did not run the hook; restart it",
        Limit "limit" "the daemon holds as many containers as it can",
        Runtime "runtime" "its runtime has a kernel of its own",
        Selinux "selinux" "the SELinux policy does not let the daemon make sockets with the container's label",
        NoAnswer "no-answer" "the daemon was too slow, or could not save its record, when it started; restart it",
        LostListener "lost-listener" "its seccomp listener was closed, so its socket calls fail with ENOSYS; restart it",
    }
}

/// The name and the text of the one reason for being unsupervised that passes by itself.
pub const STARTING: (&str, &str) = ("starting", "it is starting, or has just joined the network");

reasons! {
    /// Why a container's host sockets are pinned to an interface, and not sealed.
    Unsealed {
        Host "host" "the seal does not hold on this host",
        IoUring "io-uring" "its seccomp profile allows io_uring, whose calls cannot be trapped",
        Profile "profile" "its seccomp profile has conditions on setsockopt",
        Selinux "selinux" "the SELinux policy does not let the daemon bind sockets with the container's label",
        OldFilter "old-filter" "it started before the seal was available; restart it",
        Member "member" "a container that shares its network is unsupervised or cannot be sealed",
    }
}

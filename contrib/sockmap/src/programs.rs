//! Loads the eBPF programs of `bpf/join.c`, and updates their maps.
//!
//! A joined socket holds a reference to its program, and that to the maps, so queued data survives this process.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData, SockHash};
use aya::programs::{Program, SchedClassifier, SkMsg, TestRun, TestRunOptions};
use aya::{Btf, Ebpf, EbpfLoader};

use crate::ends::Ends;

/// Placeholders of the size of `struct end` and `struct user` in `bpf/join.c`. Only the programs read them.
type End = [u64; 4];
type User = [u64; 32];
const BPF_NOEXIST: u64 = 1;

pub(crate) struct Programs {
    sockets: SockHash<MapData, u64>,
    ends: HashMap<MapData, u64, End>,
    users: HashMap<MapData, u64, User>,
    object: Ebpf,
}

fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    object.program_mut(name).with_context(|| format!("the program {name} is missing"))
}

impl Programs {
    pub(crate) fn load(max_pairs: usize) -> Result<Self> {
        let types = Btf::from_sys_fs().context("cannot read the kernel's BTF")?;
        let entries = u32::try_from(2 * max_pairs)?;
        let mut object = EbpfLoader::new()
            .btf(Some(&types))
            .map_max_entries("sockets", entries)
            .map_max_entries("ends", entries)
            .map_max_entries("users", entries)
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/join.o")))?;
        let mut map = |name| object.take_map(name).with_context(|| format!("the map {name} is missing"));
        let sockets = SockHash::try_from(map("sockets")?)?;
        let (ends, users) = (map("ends")?.try_into()?, map("users")?.try_into()?);

        <&mut SchedClassifier>::try_from(program(&mut object, "set_peer")?)?.load()?;
        let route: &mut SkMsg = program(&mut object, "route")?.try_into()?;
        route.load()?;
        route.attach(sockets.fd())?;
        Ok(Self { sockets, ends, users, object })
    }

    pub(crate) fn join(&mut self, user: u32, ends: &Ends<'_>) -> Result<()> {
        let ([a, b], [socket_a, socket_b]) = (ends.cookies(), ends.sockets());
        // Removing a socket from the map drops its queue. That is safe here: until `set_peer`, the queue is empty.
        self.add(a, socket_a)?;
        self.add(b, socket_b).inspect_err(|_| drop(self.sockets.remove(&a)))?;
        // This fails if the user has an entry already, which is fine.
        drop(self.users.insert(u64::from(user), User::default(), BPF_NOEXIST));
        self.set_peer(a, b, user).and_then(|()| self.set_peer(b, a, user)).inspect_err(|_| self.forget([a, b]))
    }

    fn set_peer(&mut self, cookie: u64, peer: u64, user: u32) -> Result<()> {
        self.ends.insert(cookie, End::default(), 0)?;
        // The kernel may take these bytes for packet headers, and then demands that the packet is long enough.
        let mut packet = [cookie, peer, user.into()].map(u64::to_ne_bytes).concat();
        packet.resize(64, 0);
        let program: &mut SchedClassifier = program(&mut self.object, "set_peer")?.try_into()?;
        let run = program.test_run(TestRunOptions { data_in: Some(&packet), ..TestRunOptions::new() })?;
        ensure!(run.return_value == 0, "an end has gone from the map");
        Ok(())
    }

    fn add(&mut self, cookie: u64, socket: BorrowedFd<'_>) -> Result<()> {
        let inserted = self.sockets.insert(cookie, socket, BPF_NOEXIST);
        inserted.context("the kernel refuses an end, which may be joined already")
    }

    /// Gives the socket back to plain TCP. Whatever is in its queue is dropped.
    pub(crate) fn unjoin(&mut self, cookie: u64) -> Result<()> {
        self.sockets.remove(&cookie).context("this socket is not joined")
    }

    /// The cookies of the joined sockets that are still open. The kernel removes a socket from the map when it closes.
    pub(crate) fn open_sockets(&self) -> Result<HashSet<u64>> {
        Ok(self.sockets.keys().collect::<Result<_, _>>()?)
    }

    pub(crate) fn forget(&mut self, cookies: [u64; 2]) {
        cookies.iter().for_each(|cookie| drop(self.ends.remove(cookie)));
    }

    pub(crate) fn forget_user(&mut self, user: u32) {
        drop(self.users.remove(&user.into()));
    }
}

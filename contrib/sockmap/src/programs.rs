//! The eBPF programs of `bpf/join.c` and their maps.
//!
//! A joined socket holds the program that routes its writes, and that holds the maps. So what is queued outlives us.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData, SockHash};
use aya::programs::{Program, SchedClassifier, SkMsg, TestRun, TestRunOptions};
use aya::{Btf, Ebpf, EbpfLoader};

use crate::ends::Ends;

/// As large as the programs' structures of these names, which only they look into.
type End = [u64; 4];
type User = [u64; 32];
const ONLY_IF_NEW: u64 = 1;

pub struct Programs {
    sockets: SockHash<MapData, u64>,
    ends: HashMap<MapData, u64, End>,
    users: HashMap<MapData, u64, User>,
    object: Ebpf,
}

fn program<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    object.program_mut(name).with_context(|| format!("the program {name} is missing"))
}

impl Programs {
    pub fn load(most_pairs: usize) -> Result<Self> {
        let types = Btf::from_sys_fs().context("cannot read the kernel's BTF")?;
        let entries = u32::try_from(2 * most_pairs)?;
        let mut object = EbpfLoader::new()
            .btf(Some(&types))
            .map_max_entries("sockets", entries)
            .map_max_entries("ends", entries)
            .map_max_entries("users", entries)
            .load(aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/join.o")))?;
        let mut map = |name| object.take_map(name).with_context(|| format!("the map {name} is missing"));
        let sockets = SockHash::try_from(map("sockets")?)?;
        let (ends, users) = (map("ends")?.try_into()?, map("users")?.try_into()?);

        <&mut SchedClassifier>::try_from(program(&mut object, "introduce")?)?.load()?;
        let route: &mut SkMsg = program(&mut object, "route")?.try_into()?;
        route.load()?;
        route.attach(sockets.fd())?;
        Ok(Self { sockets, ends, users, object })
    }

    pub fn join(&mut self, user: u32, ends: &Ends<'_>) -> Result<()> {
        let [a, b] = ends.cookies;
        // Taking a socket out of its map drops its queue. Until it is introduced, that is empty.
        self.add(a, ends.sockets[0])?;
        self.add(b, ends.sockets[1]).inspect_err(|_| drop(self.sockets.remove(&a)))?;
        // This fails for a user who is known.
        drop(self.users.insert(u64::from(user), User::default(), ONLY_IF_NEW));
        self.introduce(a, b, user).and_then(|()| self.introduce(b, a, user)).inspect_err(|_| self.forget([a, b]))
    }

    fn introduce(&mut self, cookie: u64, peer: u64, user: u32) -> Result<()> {
        self.ends.insert(cookie, End::default(), 0)?;
        // The kernel wants room for a packet's headers, whichever the bytes seem to announce.
        let mut packet = [cookie, peer, user.into()].map(u64::to_ne_bytes).concat();
        packet.resize(64, 0);
        let program: &mut SchedClassifier = program(&mut self.object, "introduce")?.try_into()?;
        let run = program.test_run(TestRunOptions { data_in: Some(&packet), ..TestRunOptions::new() })?;
        ensure!(run.return_value == 0, "an end has gone from the map");
        Ok(())
    }

    fn add(&mut self, cookie: u64, socket: BorrowedFd<'_>) -> Result<()> {
        self.sockets
            .insert(cookie, socket, ONLY_IF_NEW)
            .context("the kernel refuses an end, which may be joined already")
    }

    /// Gives the socket back to plain TCP. Whatever is in its queue is dropped.
    pub fn part(&mut self, cookie: u64) -> Result<()> {
        self.sockets.remove(&cookie).context("this socket is not joined")
    }

    /// The kernel takes a socket out of its map when it is closed.
    pub fn open_sockets(&self) -> Result<HashSet<u64>> {
        Ok(self.sockets.keys().collect::<Result<_, _>>()?)
    }

    pub fn forget(&mut self, cookies: [u64; 2]) {
        cookies.iter().for_each(|cookie| drop(self.ends.remove(cookie)));
    }

    pub fn forget_user(&mut self, user: u32) {
        drop(self.users.remove(&user.into()));
    }
}

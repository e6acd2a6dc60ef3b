//! Memory mappings: a file that threads and processes share as atomic words, and a stack for `clone`.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);
/// The size of the inaccessible area below a stack. It is a whole number of pages on every architecture.
const GUARD_SIZE: usize = 64 << 10;

#[derive(Debug)]
struct Mapping {
    start: NonNull<libc::c_void>,
    length: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every borrow of it has ended.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

fn non_zero(length: usize) -> io::Result<NonZeroUsize> {
    NonZeroUsize::new(length).ok_or_else(|| io::ErrorKind::InvalidInput.into())
}

/// A file's contents as atomic words. It needs no descriptor once it is made.
#[derive(Debug)]
pub struct SharedWords(Mapping);

// SAFETY: the memory is only ever reached as atomics.
unsafe impl Send for SharedWords {}
// SAFETY: as above.
unsafe impl Sync for SharedWords {}

impl SharedWords {
    /// Makes the file at least `count` words long, and maps them.
    pub fn map(file: BorrowedFd<'_>, count: usize) -> io::Result<Self> {
        let length = count * size_of::<AtomicU64>();
        if nix::sys::stat::fstat(file)?.st_size < length as libc::off_t {
            nix::unistd::ftruncate(file, length as libc::off_t)?;
        }
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mmap(None, non_zero(length)?, READ_WRITE, MapFlags::MAP_SHARED, file, 0) }?;
        Ok(Self(Mapping { start, length }))
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`, and any bits are a valid word.
        unsafe { std::slice::from_raw_parts(self.0.start.as_ptr().cast(), self.0.length / size_of::<AtomicU64>()) }
    }
}

/// A stack for `clone`, above an inaccessible guard area that catches an overflow.
pub(super) struct Stack(Mapping);

impl Stack {
    pub(super) fn new(size: usize) -> io::Result<Self> {
        let (length, flags) = (GUARD_SIZE + size, MapFlags::MAP_PRIVATE | MapFlags::MAP_STACK);
        // SAFETY: the kernel picks an unused address, and the guard lies within the new mapping.
        unsafe {
            let mapping = Mapping { start: mmap_anonymous(None, non_zero(length)?, READ_WRITE, flags)?, length };
            mprotect(mapping.start, GUARD_SIZE, ProtFlags::PROT_NONE)?;
            Ok(Self(mapping))
        }
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        let Mapping { start, length } = self.0;
        // SAFETY: this is the writable part of the mapping, which `self` owns.
        unsafe { std::slice::from_raw_parts_mut(start.as_ptr().cast::<u8>().add(GUARD_SIZE), length - GUARD_SIZE) }
    }
}

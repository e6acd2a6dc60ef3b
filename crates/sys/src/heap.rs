//! Shrinking the C library's heap.

/// Gives free pages back to the kernel. glibc keeps those that lie below a page in use, and musl keeps none.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each heap that it looks at.
    unsafe {
        libc::malloc_trim(0);
    }
}

//! Reading the fields of binary structures, such as the kernel's, without a panic on short input.

/// `N` bytes from the offset `at`, or zeros if `bytes` is too short.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..at + N).and_then(|part| part.try_into().ok()).unwrap_or([0; N])
}

//! Sends consecutive UDP datagrams of one size in one call, so that they cross the stack once.

use std::io::{self, IoSlice};

/// The most segments that every kernel takes.
const MAX_SEGMENTS: usize = 64;
/// Larger datagrams go alone: segments must fit the path's MTU, and are never fragmented.
const MAX_SEGMENT: usize = 1472;
/// The most bytes in one call. It is small against a receiver's buffer, which must take them all at once.
const MAX_RUN: usize = 48 << 10;

/// Sends the datagrams in order. `send` gets one, or several of which only the last may be shorter than the first.
pub fn send_all<K>(mut datagrams: &[(K, &[u8])], mut send: impl FnMut(&[IoSlice<'_>]) -> io::Result<()>) {
    while let Some((_, first)) = datagrams.first() {
        let size = first.len();
        let most = if (1..=MAX_SEGMENT).contains(&size) { MAX_SEGMENTS.min(MAX_RUN / size) } else { 1 };
        let full = datagrams.iter().take(most).take_while(|(_, bytes)| bytes.len() == size).count();
        let ends_short = full < most && datagrams.get(full).is_some_and(|(_, bytes)| (1..size).contains(&bytes.len()));
        let run;
        (run, datagrams) = datagrams.split_at(full + usize::from(ends_short));
        let parts: Vec<_> = run.iter().map(|(_, bytes)| IoSlice::new(bytes)).collect();
        // A datagram that cannot be sent is lost, as UDP allows.
        if send(&parts).is_err() && parts.len() > 1 {
            parts.chunks(1).for_each(|one| drop(send(one)));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

        #[test]
        fn datagrams_keep_their_bounds_and_order(
            runs in prop::collection::vec((prop::sample::select(&[0, 1, 1200, 1473, 65527][..]), 1..70usize), 0..6),
            kernel_segments: bool,
        ) {
            let sizes = runs.into_iter().flat_map(|(size, count)| std::iter::repeat_n(size, count));
            let datagrams: Vec<_> = sizes.enumerate().map(|(index, size)| vec![index as u8; size]).collect();
            let mut sent = Vec::new();
            send_all(&datagrams.iter().map(|bytes| ((), &bytes[..])).collect::<Vec<_>>(), |parts| {
                let whole = parts.iter().map(|part| &part[..]).collect::<Vec<_>>().concat();
                match parts {
                    [_] => sent.push(whole),
                    _ if kernel_segments => sent.extend(whole.chunks(parts[0].len()).map(<[u8]>::to_vec)),
                    _ => return Err(io::ErrorKind::InvalidInput.into()),
                }
                Ok(())
            });
            prop_assert!(sent == datagrams);
        }
    }
}

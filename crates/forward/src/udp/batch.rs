//! Forwards consecutive UDP datagrams of one size in one call (`UDP_SEGMENT`), so that they cross the stack once.

use std::io;

/// How many datagrams are read from one socket before the next. It is also the most segments that every kernel takes.
const MAX_BATCH: usize = 64;

/// Larger datagrams go alone: segments must fit the path's MTU, and are never fragmented.
const MAX_SEGMENT: usize = 1472;

/// The most bytes in one call. It is small against a receiver's buffer, which must take them all at once.
const MAX_RUN: usize = 32 << 10;

const MAX_DATAGRAM: usize = 1 << 16;

pub(crate) struct Batch(Vec<u8>);

impl Default for Batch {
    fn default() -> Self {
        Self(vec![0; MAX_RUN + MAX_DATAGRAM])
    }
}

/// Datagrams of one size from one sender, back to back at the start of the buffer.
struct Run<K> {
    key: K,
    size: usize,
    count: usize,
}

impl Batch {
    /// Forwards up to [`MAX_BATCH`] datagrams, in order. `send` gets a segment size if it is given several at once.
    pub(crate) fn forward<K: PartialEq>(
        &mut self,
        mut receive: impl FnMut(&mut [u8]) -> io::Result<(usize, K)>,
        mut send: impl FnMut(&K, &[u8], Option<u16>) -> io::Result<()>,
    ) {
        // A datagram that cannot be sent is lost, as UDP allows.
        let mut flush = |Run { key, size, count }: Run<K>, buffer: &[u8]| {
            if count == 1 || send(&key, &buffer[..size * count], Some(size as u16)).is_err() {
                (0..count).for_each(|index| drop(send(&key, &buffer[index * size..][..size], None)));
            }
        };
        let mut pending: Option<Run<K>> = None;
        for received in 0..MAX_BATCH {
            let start = pending.as_ref().map_or(0, |run| run.size * run.count);
            let Ok((size, key)) = receive(&mut self.0[start..]) else { break };
            let run = match pending.take() {
                Some(run) if run.size == size && run.key == key => Run { count: run.count + 1, ..run },
                Some(run) => {
                    flush(run, &self.0);
                    self.0.copy_within(start..start + size, 0);
                    Run { key, size, count: 1 }
                }
                None => Run { key, size, count: 1 },
            };
            // The first datagram is sent at once, since most often it is the only one.
            if received == 0 || !(1..=MAX_SEGMENT).contains(&size) || size * (run.count + 1) > MAX_RUN {
                flush(run, &self.0);
            } else {
                pending = Some(run);
            }
        }
        if let Some(run) = pending {
            flush(run, &self.0);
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
        fn datagrams_keep_their_bounds_order_and_sender(
            runs in prop::collection::vec((0..2u8, prop::sample::select(&[0, 1, 1200, 1473, 65527][..]), 1..70usize), 0..6),
            kernel_segments: bool,
        ) {
            let shapes = runs.into_iter().flat_map(|(key, size, count)| std::iter::repeat_n((key, size), count));
            let datagrams: Vec<_> = shapes.enumerate().map(|(index, (key, size))| (key, vec![index as u8; size])).collect();
            let (mut waiting, mut sent, mut batch) = (datagrams.iter(), Vec::new(), Batch::default());
            while waiting.len() > 0 {
                let receive = |buffer: &mut [u8]| {
                    let (key, bytes) = waiting.next().ok_or(io::ErrorKind::WouldBlock)?;
                    buffer[..bytes.len()].copy_from_slice(bytes);
                    Ok((bytes.len(), *key))
                };
                batch.forward(receive, |&key, bytes, segment| {
                    match segment {
                        Some(_) if !kernel_segments => return Err(io::ErrorKind::InvalidInput.into()),
                        Some(size) => sent.extend(bytes.chunks(size.into()).map(|part| (key, part.to_vec()))),
                        None => sent.push((key, bytes.to_vec())),
                    }
                    Ok(())
                });
            }
            prop_assert!(sent == datagrams);
        }
    }
}

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| _ = bypassd_fuzz::handshake(input));

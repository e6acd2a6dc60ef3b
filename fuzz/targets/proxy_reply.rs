#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    bypassd_fuzz::proxy_reply(input);
});

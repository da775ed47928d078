#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_front::check_frame(input));

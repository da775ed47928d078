#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_websocket::fuzzing::check_bytes(input));

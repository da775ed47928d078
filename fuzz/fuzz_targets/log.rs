#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_state::fuzzing::check_log(input));

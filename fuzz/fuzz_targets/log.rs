#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_home::fuzzing::check_log(input));

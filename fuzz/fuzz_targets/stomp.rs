#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_stomp::fuzzing::check_frames(input));

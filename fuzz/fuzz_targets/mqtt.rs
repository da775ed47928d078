#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_mqtt::fuzzing::check_packet(input));

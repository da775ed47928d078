#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| spanmq_amqp::fuzzing::check_frame(input));

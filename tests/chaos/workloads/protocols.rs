//! Clients of AMQP, STOMP and MQTT, each of which gets what the others send.

use super::{
    Habits, Output, Part, Role,
    foreign::{Library, Mode, SIDECAR, Settings},
    mix::{PATIENT, bursts, of},
};

pub fn parts(large_share: f64) -> Vec<Part> {
    let part = |name, brokers, role| Part { name, brokers, timeout_s: PATIENT, role };
    let settings = |library| Settings { library, mode: Mode::ClientAcknowledge, options: "" };
    let sends = |name, brokers, library, destinations| {
        let output = Output { pause_ms: 200..=500, ..bursts(destinations, large_share) };
        part(name, brokers, Role::ForeignProducer(output, settings(library)))
    };
    let takes = |name, brokers, library, habits| {
        part(name, brokers, Role::ForeignConsumer(habits, settings(library)))
    };
    let every = &["queue:kept", "queue:p.amqp", "queue:c.p.stomp", "topic:p.news"];
    // A session of MQTT keeps what its topics get, as a durable subscription does.
    let session = |name| Habits { durable: Some(name), ..of("topic:p.news") };
    vec![
        sends("amqp-sender", SIDECAR, Library::Amqp, every),
        sends("stomp-sender", SIDECAR, Library::Stomp, every),
        sends("mqtt-sender", "bcd", Library::Mqtt, &["topic:p.news"]),
        takes("amqp-receiver", "cbd", Library::Amqp, of("queue:p.amqp")),
        takes("stomp-receiver", "bd", Library::Stomp, of("queue:c.p.stomp")),
        takes("mqtt-roaming", "bdc", Library::Mqtt, session("roaming")),
        takes("mqtt-sheltered", SIDECAR, Library::Mqtt, session("sheltered")),
    ]
}

//! A body says which message it is, and shows whether it has been garbled.

use std::sync::LazyLock;

use spanmq_model::Id;

pub const MAX_FILLER_BYTES: usize = 600_000;
const SHIFTS: usize = 251;

static FILLER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; MAX_FILLER_BYTES + SHIFTS];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

fn filler(number: u64, bytes: usize) -> Option<&'static [u8]> {
    FILLER[number as usize % SHIFTS..].get(..bytes)
}

pub fn write(Id(producer, number): &Id, filler_bytes: usize) -> Vec<u8> {
    let head = format!("{producer} {number} {filler_bytes} ");
    [head.as_bytes(), filler(*number, filler_bytes).unwrap_or_default()].concat()
}

pub fn read(body: &[u8]) -> Option<Id> {
    let mut parts = body.splitn(4, |byte| *byte == b' ');
    let mut word = || str::from_utf8(parts.next()?).ok();
    let (producer, number, bytes) = (word()?, word()?.parse().ok()?, word()?.parse().ok()?);
    (parts.next()? == filler(number, bytes)?).then(|| Id(producer.into(), number))
}

#[test]
fn a_changed_or_shortened_body_is_noticed() {
    let id = Id("p".into(), 300);
    let mut body = write(&id, 40);
    assert_eq!(read(&body), Some(id));
    assert_eq!(read(&body[..body.len() - 1]), None);
    body[20] ^= 1;
    assert_eq!(read(&body), None);
}

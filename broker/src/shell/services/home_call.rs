//! Unary calls that a home answers.

use std::time::Duration;

use spanmq_api::v1::{Delivery, DeliveryBatch};
use spanmq_engine::{
    Input, Reply,
    relay::{self, Call},
};
use tonic::{Request, Status};

use super::unpack::unpack;
use crate::shell::{handle::Handle, outlets, port::guard::Began};

/// The most that an answer is given to reach its caller before the caller's deadline.
const WAY_BACK: Duration = Duration::from_millis(100);

pub async fn call<T>(
    handle: &Handle,
    request: Request<T>,
    call: impl FnOnce(T) -> Call,
) -> Result<relay::Reply, Status> {
    let deadline = time_to_answer(&request)
        .map_or(u64::MAX, |time| handle.clock.now() + time.as_millis() as u64);
    let bearer = request.extensions().get().cloned();
    let call = Box::new(call(request.into_inner()));
    match outlets::call(handle, bearer, |client| Input::Call { client, call, deadline }).await? {
        Reply::Home(reply) => Ok(reply),
        _ => Err(mismatched()),
    }
}

/// How soon an answer must leave, to come before the caller's deadline.
pub fn time_to_answer<T>(request: &Request<T>) -> Option<Duration> {
    let timeout = parse_timeout(request.metadata().get("grpc-timeout")?.to_str().ok()?)?;
    // A large request, or the check of its token, has taken some of that.
    let spent = request.extensions().get().map_or(Duration::ZERO, |Began(at)| at.elapsed());
    Some(timeout.saturating_sub(spent + WAY_BACK.min(timeout / 10)))
}

pub fn mismatched() -> Status {
    Status::internal("the broker answered another question")
}

pub fn deliveries(batches: Vec<DeliveryBatch>) -> Vec<Delivery> {
    unpack(&mut batches.into(), usize::MAX)
}

/// tonic enforces this header, and does not say what it read.
fn parse_timeout(text: &str) -> Option<Duration> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count = u64::from(digits.parse::<u32>().ok()?);
    match unit {
        "H" => Some(Duration::from_hours(count)),
        "M" => Some(Duration::from_mins(count)),
        "S" => Some(Duration::from_secs(count)),
        "m" => Some(Duration::from_millis(count)),
        "u" => Some(Duration::from_micros(count)),
        "n" => Some(Duration::from_nanos(count)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_is_read_in_each_unit() {
        let millis = |text| parse_timeout(text).map(|timeout| timeout.as_millis());
        let read = ["1H", "2M", "3S", "4m", "5000u", "6000000n"].map(millis);
        assert_eq!(read, [3_600_000, 120_000, 3_000, 4, 5, 6].map(Some));
        assert_eq!(["", "S", "5", "5x", "-5S", "5é"].map(millis), [None; 6]);
    }
}

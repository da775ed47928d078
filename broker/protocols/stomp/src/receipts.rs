//! The client's frames that are under way, in steps. A step is one frame that has a receipt or that
//! others wait for, or else all the frames in a row that came together. A RECEIPT is written once
//! its step and all before it have succeeded.

use std::collections::VecDeque;

use spanmq_api::Error;

use super::{
    codec::Output,
    protocol::{Due, Link, Promise},
};

/// No more frames are taken while the steps have this much.
const MAX_BYTES: usize = 1 << 20;
const STEP_BYTES: usize = 128;

/// Which of the later frames wait until a step has ended.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Holds {
    #[default]
    Nothing,
    Sends,
    Everything,
}

#[derive(Default)]
struct Step {
    receipt: Option<String>,
    holds: Holds,
    has_succeeded: bool,
}

#[derive(Default)]
pub struct Receipts {
    steps: VecDeque<Step>,
    first_number: u64,
    bytes: usize,
    /// How many steps have yet to end, by what they hold.
    unended: [usize; 3],
    /// The last step's, while frames may join it.
    shared: Option<Promise>,
    /// The first, with its frame's receipt.
    failure: Option<(Error, Option<String>)>,
}

impl Receipts {
    /// The promise for a frame.
    pub fn begin(&mut self, link: &Link, receipt: Option<&str>, holds: Holds) -> Promise {
        let may_share = receipt.is_none() && holds == Holds::Nothing;
        if let Some(shared) = self.shared.as_ref().filter(|_| may_share) {
            return shared.part();
        }
        self.close_step();
        let number = self.first_number + self.steps.len() as u64;
        let promise = link.promise(Due::Step { number, has_receipt: receipt.is_some() });
        self.shared = may_share.then(|| promise.harmless_part());
        self.bytes += STEP_BYTES + receipt.map_or(0, str::len);
        self.unended[holds as usize] += 1;
        self.steps.push_back(Step { receipt: receipt.map(Into::into), holds, ..Step::default() });
        promise
    }

    /// No more frames join the last step.
    pub fn close_step(&mut self) {
        self.shared = None;
    }

    /// Ends a step. It gives the connection's first failure, and no later one.
    pub fn end(
        &mut self,
        number: u64,
        failure: Option<Error>,
        to: &mut Output,
    ) -> Result<(), Error> {
        let Some(step) = self.steps.get_mut((number - self.first_number) as usize) else {
            return Ok(());
        };
        self.unended[step.holds as usize] -= 1;
        if let Some(error) = failure {
            let receipt = step.receipt.clone();
            return self.fail(error, receipt.as_deref());
        }
        step.has_succeeded = true;
        while let Some(Step { receipt, .. }) = self.steps.pop_front_if(|it| it.has_succeeded) {
            self.first_number += 1;
            self.bytes -= STEP_BYTES + receipt.as_ref().map_or(0, String::len);
            if let Some(receipt) = receipt {
                to.frame("RECEIPT").header("receipt-id", &receipt).end(&[]);
            }
        }
        Ok(())
    }

    /// Gives the error back, unless another came first.
    pub fn fail(&mut self, error: Error, receipt: Option<&str>) -> Result<(), Error> {
        if self.failure.is_some() {
            return Ok(());
        }
        self.failure = Some((error.clone(), receipt.map(Into::into)));
        Err(error)
    }

    /// The receipt of the frame that has had this error.
    pub fn failed_with(&self, error: &Error) -> Option<&str> {
        self.failure.as_ref().filter(|it| it.0 == *error)?.1.as_deref()
    }

    pub fn is_holding(&self, holds: Holds) -> bool {
        self.unended[holds as usize] > 0
    }

    pub fn is_idle(&self) -> bool {
        self.unended == [0; 3]
    }

    pub fn has_room(&self) -> bool {
        self.bytes < MAX_BYTES
    }

    pub fn memory_bytes(&self) -> usize {
        self.bytes
    }
}

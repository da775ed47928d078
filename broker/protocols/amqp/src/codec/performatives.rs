//! The frames that a client sends, with the fields that matter here.

use super::{
    descriptors::{
        ATTACH, BEGIN, CLOSE, DECLARE, DETACH, DISCHARGE, DISPOSITION, END, FLOW, OPEN, SASL_INIT,
        SASL_RESPONSE, TRANSFER,
    },
    outcome::{State, transaction_id},
    terminus::Terminus,
    value::{Malformed, Result, Value},
};

#[derive(Debug)]
pub struct Frame<'a> {
    pub channel: u16,
    pub performative: Performative<'a>,
}

#[derive(Debug)]
pub enum Performative<'a> {
    /// It only shows that the client is alive.
    Empty,
    SaslInit {
        mechanism: &'a str,
        response: Option<&'a [u8]>,
    },
    SaslResponse(&'a [u8]),
    Open(Open<'a>),
    Begin(Begin),
    Attach(Box<Attach<'a>>),
    Flow(Flow),
    Transfer(Transfer<'a>),
    Disposition(Disposition),
    Detach {
        handle: u32,
        closes: bool,
    },
    End,
    Close,
}

#[derive(Debug)]
pub struct Open<'a> {
    pub container: &'a str,
    pub max_frame_bytes: u32,
    pub idle_timeout_ms: u32,
    pub desired: Value<'a>,
}

#[derive(Debug)]
pub struct Begin {
    pub is_reply: bool,
    pub next_outgoing_id: u32,
    pub incoming_window: u32,
}

/// Whether a link's sender settles its deliveries as it sends them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SettleMode {
    Unsettled,
    Settled,
    Mixed,
}

#[derive(Debug)]
pub struct Attach<'a> {
    pub name: &'a str,
    pub handle: u32,
    /// The client's role.
    pub receives: bool,
    pub settle_mode: SettleMode,
    /// The receiver settles only after the sender has.
    pub settles_second: bool,
    pub source: Option<Terminus<'a>>,
    pub target: Option<Terminus<'a>>,
    /// The encoded terminus on the client's side, which a reply repeats.
    pub own_end: &'a [u8],
    pub delivery_count: u32,
    pub desired: Value<'a>,
}

#[derive(Debug)]
pub struct Flow {
    pub next_incoming_id: u32,
    pub incoming_window: u32,
    pub handle: Option<u32>,
    pub delivery_count: u32,
    pub credit: Option<u32>,
    pub drains: bool,
    pub wants_echo: bool,
    /// It asks for deliveries as a part of a transaction.
    pub is_transactional: bool,
}

#[derive(Debug)]
pub struct Transfer<'a> {
    pub handle: u32,
    pub delivery_id: Option<u32>,
    pub format: u32,
    pub is_settled: bool,
    pub has_more: bool,
    pub transaction: Option<i64>,
    pub is_aborted: bool,
    pub payload: &'a [u8],
}

#[derive(Debug)]
pub struct Disposition {
    pub is_of_receiver: bool,
    pub first: u32,
    pub last: u32,
    pub is_settled: bool,
    pub state: State,
}

/// The body of a message to the coordinator of transactions.
pub enum Control {
    Declare { is_global: bool },
    Discharge { id: i64, fails: bool },
}

fn required<T>(field: Result<Option<T>>) -> Result<T> {
    field?.ok_or(Malformed("a mandatory field is missing"))
}

impl<'a> Frame<'a> {
    /// From a whole frame, which begins with its size.
    pub fn read(frame: &'a [u8]) -> Result<Self> {
        let [_, _, _, _, words @ 2..=255, kind, high, low, ..] = *frame else {
            return Err(Malformed("its header is cut short"));
        };
        let mut rest =
            frame.get(4 * usize::from(words)..).ok_or(Malformed("its header is cut short"))?;
        let channel = u16::from_be_bytes([high, low]);
        if rest.is_empty() {
            return Ok(Self { channel, performative: Performative::Empty });
        }
        let performative = match (kind, Value::read(&mut rest)?.described()) {
            (0, Some((TRANSFER, list))) => Performative::Transfer(Transfer::read(list, rest)?),
            (0, Some((DISPOSITION, list))) => Performative::Disposition(Disposition::read(list)?),
            (0, Some((FLOW, list))) => Performative::Flow(Flow::read(list)?),
            (0, Some((OPEN, list))) => Performative::Open(Open::read(list)?),
            (0, Some((BEGIN, list))) => Performative::Begin(Begin::read(list)?),
            (0, Some((ATTACH, list))) => Performative::Attach(Attach::read(list)?.into()),
            (0, Some((DETACH, list))) => {
                let [handle, closed] = list.fields()?;
                Performative::Detach { handle: required(handle.integer())?, closes: closed.flag()? }
            }
            (0, Some((END, _))) => Performative::End,
            (0, Some((CLOSE, _))) => Performative::Close,
            (1, Some((SASL_INIT, list))) => {
                let [mechanism, response] = list.fields()?;
                let mechanism = required(mechanism.text())?;
                Performative::SaslInit { mechanism, response: response.binary()? }
            }
            (1, Some((SASL_RESPONSE, list))) => {
                Performative::SaslResponse(required(list.fields::<1>()?[0].binary())?)
            }
            _ => return Err(Malformed("it is of an unknown kind")),
        };
        Ok(Self { channel, performative })
    }
}

impl<'a> Open<'a> {
    fn read(list: Value<'a>) -> Result<Self> {
        let [container, _, max_frame, _, idle, _, _, _, desired] = list.fields()?;
        Ok(Self {
            container: container.text()?.unwrap_or_default(),
            max_frame_bytes: max_frame.integer()?.unwrap_or(u32::MAX),
            idle_timeout_ms: idle.integer()?.unwrap_or_default(),
            desired,
        })
    }
}

impl Begin {
    fn read(list: Value) -> Result<Self> {
        let [remote_channel, next_outgoing_id, incoming_window] = list.fields()?;
        Ok(Self {
            is_reply: !remote_channel.is_null(),
            next_outgoing_id: required(next_outgoing_id.integer())?,
            incoming_window: required(incoming_window.integer())?,
        })
    }
}

impl<'a> Attach<'a> {
    fn read(list: Value<'a>) -> Result<Self> {
        let [name, handle, role, sender, receiver, source, target, _, _, count, _, _, desired] =
            list.fields()?;
        let receives = role.flag()?;
        Ok(Self {
            name: required(name.text())?,
            handle: required(handle.integer())?,
            receives,
            settle_mode: match sender.integer::<u8>()? {
                Some(0) => SettleMode::Unsettled,
                Some(1) => SettleMode::Settled,
                _ => SettleMode::Mixed,
            },
            settles_second: receiver.integer::<u8>()? == Some(1),
            source: Terminus::read(source)?,
            target: Terminus::read(target)?,
            own_end: if receives { target.raw } else { source.raw },
            delivery_count: count.integer()?.unwrap_or_default(),
            desired,
        })
    }
}

impl Flow {
    fn read(list: Value) -> Result<Self> {
        let [next_id, window, _, _, handle, count, credit, _, drain, echo, properties] =
            list.fields()?;
        // Where a count is not known yet it is our first, which is 0.
        Ok(Self {
            next_incoming_id: next_id.integer()?.unwrap_or_default(),
            incoming_window: required(window.integer())?,
            handle: handle.integer()?,
            delivery_count: count.integer()?.unwrap_or_default(),
            credit: credit.integer()?,
            drains: drain.flag()?,
            wants_echo: echo.flag()?,
            is_transactional: properties.get("txn-id").is_some_and(|it| !it.is_null()),
        })
    }
}

impl<'a> Transfer<'a> {
    fn read(list: Value, payload: &'a [u8]) -> Result<Self> {
        let [handle, id, _, format, settled, more, _, state, _, aborted] = list.fields()?;
        Ok(Self {
            handle: required(handle.integer())?,
            delivery_id: id.integer()?,
            format: format.integer()?.unwrap_or_default(),
            is_settled: settled.flag()?,
            has_more: more.flag()?,
            transaction: State::read(state)?.transaction,
            is_aborted: aborted.flag()?,
            payload,
        })
    }
}

impl Disposition {
    fn read(list: Value) -> Result<Self> {
        let [role, first, last, settled, state] = list.fields()?;
        let (first, is_of_receiver) = (required(first.integer())?, role.flag()?);
        Ok(Self {
            is_of_receiver,
            first,
            last: last.integer()?.unwrap_or(first),
            is_settled: settled.flag()?,
            // A sender only repeats what it was told, which may be the coordinator's own state.
            state: if is_of_receiver { State::read(state)? } else { State::default() },
        })
    }
}

impl Control {
    pub fn read(body: Value) -> Result<Self> {
        match body.described() {
            Some((DECLARE, list)) => {
                Ok(Self::Declare { is_global: !list.fields::<1>()?[0].is_null() })
            }
            Some((DISCHARGE, list)) => {
                let [id, fails] = list.fields()?;
                Ok(Self::Discharge { id: transaction_id(id)?, fails: fails.flag()? })
            }
            _ => Err(Malformed("the coordinator takes only declare and discharge")),
        }
    }
}

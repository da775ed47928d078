//! Checks the reply addresses in packed messages, and seals the bare ones.

use bytes::{Bytes, BytesMut};
use prost::Message;
use spanmq_api::{
    Destination, Error,
    packed::{self, Item},
};

use super::grants::{Grants, denied};

/// `Properties`, without the cost of decoding what has no bearing on access.
#[derive(Message)]
struct Properties {
    #[prost(message, optional, tag = "2")]
    options: Option<Options>,
}

#[derive(Message)]
struct Options {
    #[prost(message, optional, tag = "4")]
    delay: Option<prost_types::Duration>,
    #[prost(string, tag = "6")]
    reply_to: String,
}

/// The messages up to the first that is refused.
pub struct Screened {
    pub count: u32,
    pub packed: Bytes,
    pub refusal: Option<Error>,
}

impl Grants {
    /// Takes the messages that pass off the front of `rest`, which has been checked. They are
    /// copied only if one has a bare reply address.
    pub fn screen(&self, to: &Destination, rest: &mut Bytes) -> Screened {
        let (mut count, mut bytes, mut refusal) = (0, 0, None);
        let mut copy: Option<BytesMut> = None;
        for item in packed::items(rest) {
            match self.sealed_reply_to(to, &item) {
                Ok(None) => {
                    if let Some(copy) = &mut copy {
                        copy.extend_from_slice(&rest[bytes..bytes + item.packed_len]);
                    }
                }
                Ok(Some(sealed)) => {
                    let copy = copy.get_or_insert_with(|| rest[..bytes].into());
                    packed::push_changed(copy, &item, |properties| {
                        properties.options.get_or_insert_default().reply_to = sealed;
                    });
                }
                Err(error) => {
                    refusal = Some(error);
                    break;
                }
            }
            (count, bytes) = (count + 1, bytes + item.packed_len);
        }
        let passed = rest.split_to(bytes);
        Screened { count, packed: copy.map_or(passed, BytesMut::freeze), refusal }
    }

    fn sealed_reply_to(&self, to: &Destination, item: &Item) -> Result<Option<String>, Error> {
        if item.properties.is_empty() {
            return Ok(None);
        }
        let options = Properties::decode(item.properties).ok().and_then(|it| it.options);
        let Options { delay, reply_to } = options.unwrap_or_default();
        // Its home would keep it on disk, for an account that has no grant to store anything.
        if delay.is_some() && to.reply_address().is_some() {
            return Err(denied(format!("a reply from {} cannot have a delay", self.account)));
        }
        if reply_to.is_empty() {
            return Ok(None);
        }
        let reply_to = reply_to.parse()?;
        if let Some(sealed) = self.sealed(&reply_to) {
            return Ok(Some(sealed));
        }
        // A responder would publish there with its own grants.
        let refused = |error| denied(format!("{error}, so it cannot ask for a reply there"));
        self.check_publish(&reply_to).map(|()| None).map_err(refused)
    }
}

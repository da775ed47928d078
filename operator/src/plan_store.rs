//! Keeps a network's plan in a Secret, as gzipped Protobuf. A large plan would not fit in the status.

use std::io::{Read, Write};

use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use kube::api::DynamicObject;
use prost::Message;
use serde_json::json;
use spanmq_api::internal::v1::Plan;
use spanmq_control::saved_plan::{self, BadPlan};

use crate::{
    api::{Kind, if_found, post_params},
    names,
    owner::{Failure, Owner, is_owned_by},
};

const KEY: &str = "plan.pb.gz";
/// No broker would take a larger plan.
const MAX_PLAN_BYTES: u64 = 4 << 20;

/// The Secret as it was last read or written.
pub struct PlanStore {
    owner_uid: String,
    secret: Option<DynamicObject>,
    pub plan: Result<Plan, BadPlan>,
}

impl PlanStore {
    pub async fn read(owner: &Owner) -> kube::Result<Self> {
        let secret =
            if_found(owner.api(Kind::Secret).get(&names::of_plan_secret(&owner.name)).await)?;
        let ours = secret.as_ref().filter(|it| is_owned_by(it, &owner.uid));
        let plan = ours.map_or(Err(BadPlan::Damaged), |it| {
            decode(it.data["data"][KEY].as_str().unwrap_or_default())
        });
        Ok(Self { owner_uid: owner.uid.clone(), secret, plan })
    }

    /// False for a network that has been deleted and made again.
    pub fn is_of(&self, owner: &Owner) -> bool {
        self.owner_uid == owner.uid
    }

    /// Fails with a conflict unless the Secret is still as it was read. So two operators that both
    /// think they lead cannot send different plans under one epoch.
    pub async fn save(&mut self, owner: &Owner, plan: &Plan) -> Result<(), Failure> {
        if self.plan.as_ref() == Ok(plan) {
            return Ok(());
        }
        let (api, name) = (owner.api(Kind::Secret), names::of_plan_secret(&owner.name));
        let data = json!({"data": {KEY: encode(plan)}});
        let written = match &self.secret {
            None => {
                api.create(&post_params(), &owner.child(Kind::Secret, &name, None).data(data)).await
            }
            Some(secret) if is_owned_by(secret, &owner.uid) => {
                api.replace(&name, &post_params(), &secret.clone().data(data)).await
            }
            Some(_) => return Err(Failure::name_taken(Kind::Secret, &name)),
        };
        (self.secret, self.plan) = (Some(written.map_err(Failure::of_write)?), Ok(plan.clone()));
        Ok(())
    }
}

fn encode(plan: &Plan) -> String {
    let mut zipped = GzEncoder::new(Vec::new(), Compression::default());
    let bytes = zipped.write_all(&plan.encode_to_vec()).and_then(|()| zipped.finish());
    STANDARD.encode(bytes.expect("a Vec takes every write"))
}

pub fn decode(text: &str) -> Result<Plan, BadPlan> {
    let (zipped, mut bytes) = (STANDARD.decode(text).map_err(|_| BadPlan::Damaged)?, Vec::new());
    GzDecoder::new(&zipped[..])
        .take(MAX_PLAN_BYTES)
        .read_to_end(&mut bytes)
        .map_err(|_| BadPlan::Damaged)?;
    saved_plan::from_bytes(&bytes)
}

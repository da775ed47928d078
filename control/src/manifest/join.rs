//! The `spec` of a `BrokerNetwork` in a second cluster. The fields' doc comments are what
//! `kubectl explain` shows.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;
use spanmq_api::is_service_account;

use super::{Problem, Template, problem::Path};

/// All that a spec with `join` may have. The rest is the first cluster's to say.
pub const JOINING_FIELDS: [&str; 3] = ["join", "image", "template"];

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[serde(expecting = "a mapping with `invitationSecretName`")]
pub struct Join {
    /// A Secret in this namespace, with what `spanmq invite` has printed under the key
    /// `invitation`. It may be deleted once the site has joined.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$"))]
    pub invitation_secret_name: String,
}

/// A spec that makes its cluster a site of another's network.
#[derive(Clone, Debug, Deserialize)]
pub struct JoiningSpec {
    pub join: Join,
    pub image: Option<String>,
    pub template: Option<Template>,
}

impl JoiningSpec {
    pub fn is_meant_by(spec: &Value) -> bool {
        !spec["join"].is_null()
    }

    pub fn check(spec: &Value) -> Result<Self, Problem> {
        let at = Path::top("spec");
        let mut fields = spec.as_object().into_iter().flatten();
        let is_foreign = |(key, value): &(&String, &Value)| {
            !value.is_null() && !JOINING_FIELDS.contains(&key.as_str())
        };
        if let Some((key, _)) = fields.find(is_foreign) {
            return Err(at.key(key).problem(
                "beside `join` a spec has only `image` and `template`: the rest belongs in the \
                 manifest of the first cluster",
            ));
        }
        let spec: Self = at.parse(spec)?;
        let name = &spec.join.invitation_secret_name;
        // A Secret's name has the form of a ServiceAccount's.
        if !is_service_account(&format!("any/{name}")) || name.contains('/') {
            let at = at.key("join").key("invitationSecretName");
            return Err(at.problem("it cannot be a Secret's name"));
        }
        spec.template.iter().try_for_each(|it| it.check(&at.key("template")))?;
        Ok(spec)
    }

    /// Refuses a spec with `join`, for where a whole network is needed.
    pub(super) fn rule_out(spec: &Value) -> Result<(), Problem> {
        if !Self::is_meant_by(spec) {
            return Ok(());
        }
        Self::check(spec)?;
        Err(Path::top("spec").key("join").problem(
            "this makes a cluster a site of another's network, and names no brokers: give it to \
             `kubectl apply` there, and use the manifest of the first cluster here",
        ))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::manifest::Network;

    #[test]
    fn a_spec_that_joins_has_no_brokers_and_is_no_network() {
        let join = json!({"invitationSecretName": "demo-spanmq-invitation"});
        let refusal = |spec| Network::check("shop", "demo", &spec).unwrap_err().to_string();
        assert!(refusal(json!({"join": join})).starts_with("spec.join: this makes a cluster a"));
        let both = refusal(json!({"join": join, "brokers": [{"name": "a"}]}));
        assert!(both.starts_with("spec.brokers: beside `join`"), "{both}");
        let unnamed = refusal(json!({"join": {"invitationSecretName": "A b"}}));
        assert!(unnamed.starts_with("spec.join.invitationSecretName: "), "{unnamed}");
    }

    #[test]
    fn a_site_has_its_own_image_and_the_last_word_on_templates() {
        let memory = |size: &str| json!({"resources": {"limits": {"memory": size}}});
        let given =
            json!({"brokers": [{"name": "a", "template": memory("2Gi")}], "image": "first"});
        let at_site = |template: Value| {
            let own = json!({"join": {"invitationSecretName": "s"}, "template": template});
            let network = Network::check("shop", "demo", &given).unwrap();
            network.adapted_to(&JoiningSpec::check(&own).unwrap())
        };
        let network = at_site(memory("3Gi")).unwrap();
        assert_eq!(network.spec().image, None);
        assert_eq!(network.memory_bytes(&network.spec().brokers[0]), 3 << 30);
        let too_little = at_site(memory("1Mi")).unwrap_err().to_string();
        assert!(too_little.starts_with("spec.template.resources.limits.memory"), "{too_little}");
    }
}

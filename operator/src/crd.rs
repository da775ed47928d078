//! The CustomResourceDefinitions, generated from the types of their specs and statuses.

use kube::core::{
    ApiResource,
    schema::{OptionalEnum, OptionalIntOrString, StructuralSchemaRewriter},
};
use schemars::{
    JsonSchema, Schema,
    generate::SchemaSettings,
    transform::{AddNullable, RecursiveTransform},
};
use serde_json::{Value, json};
use spanmq_control::manifest::{
    DestinationRule, GROUP, JOINING_FIELDS, Join, MAX_NAMES_LENGTH, REPLICA_COUNTS, Spec, VERSION,
};

use crate::{api::Kind, destinations::DestinationStatus, status::Status};

const READY: &str = ".status.conditions[?(@.type==\"Ready\")]";

pub fn broker_network() -> Value {
    let columns = [
        ("Ready", "string", &*format!("{READY}.status")),
        ("Brokers", "string", ".status.readyBrokers"),
        ("Bridges", "string", ".status.bridgesUp"),
        ("Epoch", "integer", ".status.epoch"),
    ];
    let mut definition = definition(Kind::BrokerNetwork, "bn", &columns, root_schema());
    let wide = [("Sites", ".status.sitesAttached"), ("Site", ".status.site")].map(
        |(name, path)| json!({"name": name, "type": "string", "jsonPath": path, "priority": 1}),
    );
    let columns = definition["spec"]["versions"][0]["additionalPrinterColumns"].as_array_mut();
    columns.into_iter().for_each(|columns| columns.extend(wide.clone()));
    definition
}

pub fn destination() -> Value {
    let columns = [
        ("Network", "string", ".spec.network.name"),
        ("Match", "string", ".spec.match"),
        ("Ready", "string", &*format!("{READY}.status")),
        ("Reason", "string", &*format!("{READY}.reason")),
    ];
    let mut definition = definition(Kind::Destination, "dest", &columns, destination_schema());
    definition["spec"]["versions"][0]["selectableFields"] =
        json!([{"jsonPath": ".spec.network.name"}]);
    definition
}

/// Each column is a name, a type and a path.
fn definition(
    kind: Kind,
    short_name: &str,
    columns: &[(&str, &str, &str)],
    schema: Value,
) -> Value {
    let ApiResource { kind, plural, .. } = kind.resource();
    let columns = columns.iter().chain(&[("Age", "date", ".metadata.creationTimestamp")]);
    let columns =
        columns.map(|(name, kind, path)| json!({"name": name, "type": kind, "jsonPath": path}));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{plural}.{GROUP}"),
            // Deleting the definition would delete all of its objects.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": plural,
                "singular": kind.to_lowercase(),
                "shortNames": [short_name],
                "categories": ["spanmq"],
            },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": columns.collect::<Value>(),
                "schema": {"openAPIV3Schema": schema},
            }],
        },
    })
}

fn destination_schema() -> Value {
    let mut spec = schema::<DestinationRule>();
    let label = |what: &str| json!({"description": what, "type": "string", "maxLength": 63, "pattern": "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"});
    spec["properties"]["network"] = json!({
        "description": "The BrokerNetwork that this rule is for. It cannot be changed.",
        "type": "object",
        "required": ["name"],
        "properties": {"name": label("Its name."), "namespace": label("Left out, this object's own.")},
        "x-kubernetes-validations": [{"rule": "self == oldSelf", "message": "cannot be changed: make another Destination"}],
    });
    spec["properties"].as_object_mut().and_then(|fields| fields.shift_remove("home"));
    spec["properties"].as_object_mut().and_then(|fields| fields.shift_remove("homes"));
    // The status says better what is wrong with a pattern.
    spec["properties"]["match"].as_object_mut().and_then(|it| it.shift_remove("pattern"));
    spec["required"] = json!(["network", "match"]);
    json!({
        "description": "A team's settings for its own queues or topics. The network must let the team's namespace manage them.",
        "type": "object",
        "required": ["spec"],
        "properties": {"spec": spec, "status": schema::<DestinationStatus>()},
    })
}

fn root_schema() -> Value {
    let mut spec = schema::<Spec>();
    let fields = spec["properties"].as_object().into_iter().flat_map(|it| it.keys());
    let of_first_cluster = fields.filter(|field| !JOINING_FIELDS.contains(&field.as_str()));
    let has_none = Vec::from_iter(of_first_cluster.map(|field| format!("!has(self.{field})")));
    spec["properties"]["join"] = schema::<Join>();
    spec["properties"]["join"]["description"] = "Makes this cluster a site of another's network, \
        in place of `brokers`. `spanmq invite SITE -o yaml` prints it. An `image` or a `template` \
        beside it is for this site alone."
        .into();
    spec.as_object_mut().and_then(|it| it.shift_remove("required"));
    spec["x-kubernetes-validations"] = json!([
        {"rule": "has(self.brokers) || has(self.join)", "message": "needs brokers, or join"},
        {
            "rule": format!("!has(self.join) || {}", has_none.join(" && ")),
            "message": "beside join there may be only image and template: the rest belongs in the first cluster",
        },
        // Otherwise an invitation that is applied to the wrong cluster would replace the manifest.
        {
            "rule": "has(self.join) == has(oldSelf.join)",
            "message": "cannot change between brokers and join: is this the right cluster?",
        },
        known_broker("links", "from"),
        known_broker("links", "to"),
        known_broker("destinations", "home"),
        {
            "rule": "!has(self.brokers) || !has(self.defaultHome) || self.brokers.exists(b, b.name == self.defaultHome)",
            "messageExpression": "'unknown broker \"%s\": it is not in spec.brokers'\
                .format([self.defaultHome])",
            "fieldPath": ".defaultHome",
        },
    ]);
    spec["properties"]["links"]["items"]["x-kubernetes-validations"] = json!([{
        "rule": "self.from != self.to",
        "messageExpression": "'broker \"%s\" cannot link to itself'.format([self.from])",
    }]);
    spec["properties"]["brokers"]["items"]["x-kubernetes-validations"] = json!([{
        "rule": format!("!has(self.replicas) || self.replicas in {REPLICA_COUNTS:?}"),
        "message": "replicas must be 1, 3 or 5",
        "fieldPath": ".replicas",
    }]);
    let rule = &mut spec["properties"]["access"]["properties"]["rules"]["items"];
    rule["properties"]["serviceAccount"]["x-kubernetes-validations"] = json!([{
        "rule": "self in ['', '*/local/default'] || self.matches('^([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?/){1,2}([*]|[a-z0-9]([-.a-z0-9]*[a-z0-9])?)$')",
        "message": "must be NAMESPACE/NAME or NAMESPACE/*, with or without SITE/ before it, or */local/default",
    }]);
    // These two are the list's keys, and a key that may be left out must have a default.
    for key in ["serviceAccount", "user"] {
        rule["properties"][key]["default"] = "".into();
    }
    rule["x-kubernetes-validations"] = json!([
        {
            "rule": "(size(self.serviceAccount) == 0) != (size(self.user) == 0)",
            "message": "a rule needs either serviceAccount or user",
        },
        {
            "rule": "(size(self.user) > 0) == has(self.passwordSecretRef)",
            "message": "user and passwordSecretRef go together",
        },
        {"rule": "size(self.user) > 0 || !has(self.sites)", "message": "only a user has sites"},
    ]);
    // An operator of 0.1.0 cannot read a rule with those defaults, and would revoke every grant
    // while it waits to be replaced. It hands out no plan that it cannot save here.
    let mut status = schema::<Status>();
    status["properties"]["plan"]["x-kubernetes-validations"] =
        json!([{"rule": "self == oldSelf", "message": "this definition is for a later operator"}]);
    let rule = &mut spec["properties"]["destinations"]["items"];
    rule["properties"]["deadLetter"]["x-kubernetes-validations"] = json!([{
        "rule": "!self.endsWith(':{name}') && !self.endsWith('://{name}')",
        "message": "needs a fixed part, as in queue:dlq.{name}",
    }]);
    let too_long = format!("size(self.metadata.name) + size(b.name) > {MAX_NAMES_LENGTH}");
    json!({
        "description": "A network of message brokers that behaves like one broker.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": MAX_NAMES_LENGTH}},
            },
            "spec": spec,
            "status": status,
        },
        "x-kubernetes-validations": [
            {
                "rule": "self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')",
                "message": "metadata.name must be a DNS label that starts with a letter",
            },
            {
                "rule": format!("!has(self.spec.brokers) || !self.spec.brokers.exists(b, {too_long})"),
                "messageExpression": format!(
                    "'\"%s\" and \"%s\" have more than {MAX_NAMES_LENGTH} characters together'\
                     .format([self.metadata.name, self.spec.brokers.filter(b, {too_long})[0].name])"
                ),
                "fieldPath": ".spec.brokers",
            },
        ],
    })
}

/// The rule that `field` names a broker in each item of `list`. The names are put in a map once:
/// searching the list for each item would exceed the API server's budget in a large network.
fn known_broker(list: &str, field: &str) -> Value {
    let names = "[self.brokers.transformMapEntry(i, b, {b.name: true})]";
    let unknown = format!("has(item.{field}) && !(item.{field} in names)");
    json!({
        "rule": format!(
            "!has(self.brokers) || !has(self.{list}) || !{names}.exists(names, self.{list}.exists(item, {unknown}))"
        ),
        "messageExpression": format!(
            "'unknown broker \"%s\": it is not in spec.brokers'\
             .format({names}.map(names, self.{list}.filter(item, {unknown})[0].{field}))"
        ),
        "fieldPath": format!(".{list}"),
    })
}

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::openapi3()
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None))
        .with_transform(AddNullable::default())
        .with_transform(StructuralSchemaRewriter)
        .with_transform(OptionalEnum)
        .with_transform(OptionalIntOrString)
        .with_transform(RecursiveTransform(tidy));
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

fn tidy(schema: &mut Schema) {
    // Without `nullable` the API server drops a null, and the rules need not allow for one.
    for key in ["title", "nullable", "default"] {
        schema.remove(key);
    }
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    // The API server deals with unknown fields itself, and forbids saying so.
    if schema.get("additionalProperties") == Some(&Value::Bool(false)) {
        schema.remove("additionalProperties");
    }
    if schema.get("type").is_some_and(|kind| kind == "integer") {
        schema.insert("format".into(), "int64".into());
    }
    if let Some(Value::String(text)) = schema.get_mut("description") {
        *text = text.replace('\n', " ");
    }
}

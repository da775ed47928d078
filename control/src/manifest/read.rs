//! Finds the networks in a YAML or JSON file, and the line of whatever is wrong with them.

use std::fmt;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;
use serde_saphyr::{MessageFormatter, Options, Spanned, UserMessageFormatter};

use super::{
    ABANDON_ANNOTATION, API_VERSION, GROUP, KIND, Network, Problem,
    problem::{Path, PathSegment, printable},
};

/// Far more than the API server would store.
pub const MAX_FILE_BYTES: usize = 16 << 20;
const TOP_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];

/// Why a file was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}{message}", line.map(|line| format!("line {line}: ")).unwrap_or_default())]
pub struct ReadError {
    /// Counts from 1.
    pub line: Option<u64>,
    pub message: String,
}

/// Every `BrokerNetwork` in a file, of which there is at least one. Other kinds are skipped.
pub fn read(bytes: &[u8]) -> Result<Vec<Network>, ReadError> {
    let mut networks: Vec<Network> = Vec::new();
    for document in parse(&decode(bytes)?)?.iter().flat_map(objects) {
        let refuse = |problem: Problem| ReadError {
            line: Some(line_of(document, &problem.path)),
            message: problem.to_string(),
        };
        let Some(network) = network(&document.value.to_json()).map_err(refuse)? else { continue };
        if networks.iter().any(|other| other.id() == network.id()) {
            let message = format!("network {:?} is in this file twice", network.name());
            return Err(refuse(Path::top("metadata").key("name").problem(message)));
        }
        networks.push(network);
    }
    if networks.is_empty() {
        let message = format!("no document has `apiVersion: {API_VERSION}` and `kind: {KIND}`");
        return Err(ReadError { line: None, message });
    }
    Ok(networks)
}

fn decode(bytes: &[u8]) -> Result<String, ReadError> {
    if bytes.len() > MAX_FILE_BYTES {
        let message = format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20);
        return Err(ReadError { line: None, message });
    }
    // A byte-order mark selects UTF-16. Stray bytes do no harm in a comment, and fail the check
    // of any name that they are in.
    let text = encoding_rs::UTF_8.decode(bytes).0;
    if text.contains('\0') {
        let message = "it is neither UTF-8 nor UTF-16 with a byte-order mark: save it as UTF-8";
        return Err(ReadError { line: None, message: message.into() });
    }
    // Files that were concatenated have a byte-order mark each.
    Ok(text.replace("\n\u{feff}", "\n"))
}

fn parse(text: &str) -> Result<Vec<Spanned<Node>>, ReadError> {
    let mut options = Options::default();
    // `y` and `n` are names for brokers, not booleans.
    options.strict_booleans = true;
    options.with_snippet = false;
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| ReadError {
        line: error.location().map(|location| location.line()),
        message: format!("bad YAML: {}", printable(&UserMessageFormatter.format_message(&error))),
    })
}

/// The objects in a document: itself, or the items of a list such as `kubectl get` prints.
fn objects(document: &Spanned<Node>) -> &[Spanned<Node>] {
    match document.value.field("items").map(|(_, items)| &items.value) {
        Some(Node::List(items)) if document.value.field("spec").is_none() => items,
        _ => std::slice::from_ref(document),
    }
}

/// `None` for an object of another kind.
fn network(object: &Value) -> Result<Option<Network>, Problem> {
    let text = |key: &str| object[key].as_str().unwrap_or_default();
    // A match of kind or of group is enough, so that a typo in the other is reported, not skipped.
    if text("kind") != KIND && text("apiVersion").split('/').next() != Some(GROUP) {
        return Ok(None);
    }
    if text("kind") == super::destination::KIND {
        return Ok(None);
    }
    for (key, expected) in [("apiVersion", API_VERSION), ("kind", KIND)] {
        if text(key) != expected {
            return Err(Path::top(key).problem(format!("expected {expected}, not {}", object[key])));
        }
    }
    let mut keys = object.as_object().into_iter().flat_map(|fields| fields.keys());
    if let Some(key) = keys.find(|key| !TOP_FIELDS.contains(&key.as_str())) {
        let message = format!("unknown field `{key}`, expected one of {}", TOP_FIELDS.join(", "));
        return Err(Path::top(key).problem(message));
    }

    let (at, metadata) = (Path::top("metadata"), &object["metadata"]);
    let namespace: Option<String> = at.key("namespace").parse(&metadata["namespace"])?;
    let name: Option<String> = at.key("name").parse(&metadata["name"])?;
    let name = name.ok_or_else(|| at.key("name").problem("a network needs a name"))?;
    at.check_fields::<ObjectMeta>(metadata)?;
    let namespace = namespace.filter(|namespace| !namespace.is_empty());
    let network =
        Network::check(namespace.as_deref().unwrap_or("default"), &name, &object["spec"])?;
    Ok(Some(network.abandoning(metadata["annotations"][ABANDON_ANNOTATION].as_str())))
}

/// The line of the field at `path`, or of the nearest one above it that exists.
fn line_of(mut node: &Spanned<Node>, path: &Path) -> u64 {
    let mut line = node.referenced.line();
    for segment in &path.0 {
        let found = match (segment, &node.value) {
            (PathSegment::Key(key), value) => {
                value.field(key).map(|(key, next)| (key.referenced, next))
            }
            (PathSegment::Index(index), Node::List(items)) => {
                items.get(*index).map(|next| (next.referenced, next))
            }
            (PathSegment::Index(_), _) => None,
        };
        let Some((location, next)) = found else { break };
        (line, node) = (location.line(), next);
    }
    line
}

/// A YAML value that remembers where its parts were.
enum Node {
    Scalar(Value),
    List(Vec<Spanned<Node>>),
    Map(Vec<(Spanned<String>, Spanned<Node>)>),
}

impl Node {
    fn field(&self, name: &str) -> Option<&(Spanned<String>, Spanned<Node>)> {
        let Self::Map(fields) = self else { return None };
        fields.iter().find(|(key, _)| key.value == name)
    }

    fn to_json(&self) -> Value {
        match self {
            Self::Scalar(value) => value.clone(),
            Self::List(items) => items.iter().map(|item| item.value.to_json()).collect(),
            Self::Map(fields) => {
                fields.iter().map(|(key, node)| (key.value.clone(), node.value.to_json())).collect()
            }
        }
    }
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(NodeVisitor)
    }
}

struct NodeVisitor;

macro_rules! visit_scalars {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, value: $type) -> Result<Node, E> {
            Ok(Node::Scalar(value.into()))
        }
    )*};
}

impl<'de> Visitor<'de> for NodeVisitor {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can hold")
    }

    visit_scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);
    visit_scalars!(visit_str: &str);

    fn visit_unit<E>(self) -> Result<Node, E> {
        Ok(Node::Scalar(Value::Null))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Node::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Node, A::Error> {
        let fields = std::iter::from_fn(|| fields.next_entry().transpose());
        fields.collect::<Result<_, _>>().map(Node::Map)
    }
}

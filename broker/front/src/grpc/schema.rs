//! What the guard knows of each method. It comes from the descriptors, so that a list which is
//! added to a request is bounded with no change here.

use std::sync::LazyLock;

use foldhash::HashMap;
use prost::Message;
use prost_types::{
    DescriptorProto, FileDescriptorProto, FileDescriptorSet, field_descriptor_proto::Label,
};
use spanmq_api::{
    Reason,
    limits::{MAX_PREFETCH, MAX_TRANSACTION_OPERATIONS},
    v1::{self, admin_server},
};
use tonic_health::pb::health_server;

use crate::{
    backend::Standing,
    call::{Call, Decoder},
};

/// No list has a lower limit.
pub const SHORTEST_LIST: usize = MAX_TRANSACTION_OPERATIONS;

/// One gRPC method.
#[derive(Default)]
pub struct Method {
    pub kind: Kind,
    pub needs: Standing,
    /// It can end deliveries, or keep them from timing out.
    pub settles: bool,
    /// Set for a unary call of the API.
    pub decoder: Option<Decoder>,
    /// The fields of its request that are lists, or that have one in them.
    pub fields: Vec<Field>,
    pub lists: Vec<List>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    Produce,
    Consume,
    Publish,
    Commit,
    Restore,
    /// Any other with one request.
    Unary,
    Health,
    /// Reflection, and paths that are no method.
    #[default]
    Other,
}

pub struct Field {
    pub number: u32,
    /// Its place in the method's lists.
    pub list: Option<usize>,
    pub fields: Vec<Field>,
}

/// A repeated field or a map, counted over a whole request.
pub struct List {
    pub name: String,
    pub limit: usize,
    pub reason: Reason,
}

impl List {
    fn new(message: &str, field: &str) -> Self {
        let (limit, reason) = match (message, field) {
            ("CommitRequest", _) => (MAX_TRANSACTION_OPERATIONS, Reason::TransactionTooLarge),
            ("ProduceRequest", _) => (32_768, Reason::LimitReached),
            (_, "headers") => (1 << 20, Reason::HeadersTooLarge),
            _ => (2 * MAX_PREFETCH as usize, Reason::LimitReached),
        };
        Self { name: format!("{message}.{field}"), limit, reason }
    }
}

impl Method {
    pub fn at(path: &str) -> &'static Self {
        static METHODS: LazyLock<HashMap<String, Method>> = LazyLock::new(methods);
        static OTHER: LazyLock<Method> = LazyLock::new(Method::default);
        METHODS.get(path).unwrap_or(&OTHER)
    }
}

fn methods() -> HashMap<String, Method> {
    let sets = [v1::DESCRIPTORS, tonic_health::pb::FILE_DESCRIPTOR_SET].concat();
    let files = FileDescriptorSet::decode(&sets[..]).expect("the build made these").file;
    let mut methods = HashMap::default();
    for file in &files {
        for service in &file.service {
            let service_name = format!("{}.{}", file.package(), service.name());
            for method in &service.method {
                let kind = match method.name() {
                    _ if service_name == health_server::SERVICE_NAME => Kind::Health,
                    "Produce" => Kind::Produce,
                    "Consume" => Kind::Consume,
                    "Publish" => Kind::Publish,
                    "Commit" => Kind::Commit,
                    "Restore" => Kind::Restore,
                    _ if method.client_streaming() => Kind::Other,
                    _ => Kind::Unary,
                };
                let needs = match method.name() {
                    _ if service_name != admin_server::SERVICE_NAME => Standing::Admitted,
                    "ListQueues" | "BrowseQueue" | "DeleteQueue" | "RewindSubscription" => {
                        Standing::Owner
                    }
                    "PurgeQueue" | "RedriveQueue" | "PauseQueue" | "ResumeQueue" | "Trace" => {
                        Standing::Manager
                    }
                    "RemoveMessages" | "MoveMessages" | "ReleaseMessages" => Standing::Manager,
                    "Topology" | "Diagnose" => Standing::Observer,
                    _ => Standing::Admin,
                };
                let settles = ["Ack", "Nack", "Extend", "Commit"].contains(&method.name());
                let (decoder, mut lists) = (Call::decoder(method.name()), Vec::new());
                let fields = fields_of(&files, method.input_type(), &mut lists);
                let path = format!("/{service_name}/{}", method.name());
                methods.insert(path, Method { kind, needs, settles, decoder, fields, lists });
            }
        }
    }
    methods
}

fn fields_of(files: &[FileDescriptorProto], type_name: &str, lists: &mut Vec<List>) -> Vec<Field> {
    let Some(message) = find(files, type_name) else { return Vec::new() };
    let mut kept = Vec::new();
    for field in &message.field {
        let list = (field.label() == Label::Repeated).then(|| {
            lists.push(List::new(message.name(), field.name()));
            lists.len() - 1
        });
        let fields = fields_of(files, field.type_name(), lists);
        if list.is_some() || !fields.is_empty() {
            kept.push(Field { number: field.number() as u32, list, fields });
        }
    }
    kept
}

/// By a name such as `.spanmq.v1.Message.HeadersEntry`.
fn find<'a>(files: &'a [FileDescriptorProto], type_name: &str) -> Option<&'a DescriptorProto> {
    files.iter().find_map(|file| {
        let mut names = type_name.strip_prefix(&format!(".{}.", file.package()))?.split('.');
        let among = |messages: &'a [DescriptorProto], name| {
            messages.iter().find(|message| message.name() == name)
        };
        let outer = among(&file.message_type, names.next()?)?;
        names.try_fold(outer, |message, name| among(&message.nested_type, name))
    })
}

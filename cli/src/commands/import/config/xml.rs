//! An `activemq.xml`, which remembers what has been read of it, so that the rest can be named.
//! Notes name settings and never quote one that has not been understood, as it may be a password.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashSet},
    fmt::Display,
    path::Path,
};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use roxmltree::{Document, Error, Node, ParsingOptions};

use super::placeholders::Placeholders;
use crate::commands::import::files;

const MAX_NODES: u32 = 100_000;
/// Spring's collections, which stand for their items.
const COLLECTIONS: [&str; 3] = ["list", "set", "array"];

/// A file in the encoding that its mark or its declaration names, with `\n` for each line end.
pub fn text(path: &Path) -> Result<String, String> {
    let bytes = files::read(path)?;
    let head = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
    let declaration = head.trim_start().strip_prefix("<?xml").and_then(|it| it.split("?>").next());
    let label = declaration.and_then(|it| it.split_once("encoding")?.1.split(['"', '\'']).nth(1));
    let encoding = match (&bytes[..], label) {
        ([1..0x80, 0, ..], _) => UTF_16LE,
        ([0, 1..0x80, ..], _) => UTF_16BE,
        // What can be read as ASCII is not UTF-16, whatever it says.
        (_, Some(label)) => Encoding::for_label(label.as_bytes())
            .ok_or_else(|| format!("{}:1: its encoding is unknown", path.display()))?
            .output_encoding(),
        (_, None) => UTF_8,
    };
    Ok(encoding.decode(&bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

pub struct File<'a> {
    pub path: &'a Path,
    pub placeholders: RefCell<Placeholders>,
    document: Document<'a>,
    /// Where each `\n` is.
    line_ends: Vec<usize>,
    /// Where the elements and attributes start that have been read.
    read: RefCell<HashSet<usize>>,
    notes: RefCell<BTreeSet<(usize, String)>>,
}

impl<'a> File<'a> {
    pub fn parse(path: &'a Path, text: &'a str) -> Result<Self, String> {
        // An entity could name another file, or expand without bound.
        let allow_dtd = !text.contains("<!ENTITY");
        let options = ParsingOptions { allow_dtd, nodes_limit: MAX_NODES, ..Default::default() };
        let document = Document::parse_with_options(text, options).map_err(|error| {
            let line = match error {
                Error::UnclosedRootNode | Error::UnexpectedEndOfStream => text.lines().count(),
                _ => error.pos().row as usize,
            };
            format!("{}:{line}: {}", path.display(), fault(&error))
        })?;
        Ok(Self {
            path,
            placeholders: RefCell::default(),
            document,
            line_ends: text.match_indices('\n').map(|(at, _)| at).collect(),
            read: RefCell::default(),
            notes: RefCell::default(),
        })
    }

    pub fn root(&'a self) -> Element<'a> {
        Element { file: self, node: self.document.root_element() }
    }

    /// In the file's order, each with its file and line.
    pub fn notes(&self) -> Vec<String> {
        let line = |(at, text): &_| format!("{}: {text}", Place { file: self, at: *at });
        self.notes.borrow().iter().map(line).collect()
    }
}

/// The parser's own messages quote the file.
fn fault(error: &Error) -> &'static str {
    match error {
        Error::DtdDetected => "it declares entities, which are not expanded; write them out",
        Error::NodesLimitReached => "it has too many elements",
        Error::UnknownEntityReference(..) | Error::MalformedEntityReference(_) => {
            "bad XML: an \"&\" must be written as \"&amp;\""
        }
        Error::UnexpectedCloseTag(..) => "bad XML: an end tag does not match its start tag",
        Error::UnknownNamespace(..) => "bad XML: a prefix has no xmlns",
        Error::DuplicatedAttribute(..) => "bad XML: an attribute is given twice",
        Error::UnexpectedDeclaration(_) => "bad XML: \"<?xml\" must be the very first thing in it",
        Error::NoRootNode => "bad XML: it has no element",
        Error::UnclosedRootNode | Error::UnexpectedEndOfStream => "bad XML: it is cut short",
        _ => "bad XML: a character is out of place",
    }
}

#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub file: &'a File<'a>,
    at: usize,
}

impl Place<'_> {
    pub fn note(self, text: impl Display) {
        self.file.notes.borrow_mut().insert((self.at, text.to_string()));
    }

    pub fn is_read(self) -> bool {
        self.file.read.borrow().contains(&self.at)
    }

    fn mark_read(self) {
        self.file.read.borrow_mut().insert(self.at);
    }
}

impl Display for Place<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let line = 1 + self.file.line_ends.partition_point(|end| *end < self.at);
        write!(f, "{}:{line}", self.file.path.display())
    }
}

/// An element of ActiveMQ's schema, or the Spring bean or property that stands for it. Namespaces
/// and their prefixes are ignored.
#[derive(Clone, Copy)]
pub struct Element<'a> {
    pub file: &'a File<'a>,
    pub node: Node<'a, 'a>,
}

impl<'a> Element<'a> {
    pub fn place(self) -> Place<'a> {
        Place { file: self.file, at: self.node.range().start }
    }

    pub fn kind(self) -> String {
        let tag = self.node.tag_name().name();
        let name = match tag {
            "bean" => self.node.attribute("class").and_then(|class| class.rsplit('.').next()),
            "property" => self.node.attribute("name"),
            _ => None,
        };
        let mut letters = name.unwrap_or(tag).chars();
        letters.next().map(|first| first.to_ascii_lowercase()).into_iter().chain(letters).collect()
    }

    /// Marks it as read. Its attributes and children then count one by one.
    pub fn open(self) -> Self {
        self.place().mark_read();
        self
    }

    pub fn children(self) -> impl Iterator<Item = Self> {
        let items = |node: Node<'a, 'a>| match COLLECTIONS.contains(&node.tag_name().name()) {
            true => node.children().collect(),
            false => vec![node],
        };
        let nodes = self.node.children().flat_map(items).filter(Node::is_element);
        nodes.map(move |node| Self { node, ..self })
    }

    /// Opens what is at the end of a path of children, and all on the way.
    pub fn all(self, path: &[&str]) -> Vec<Self> {
        path.iter().fold(vec![self], |parents, kind| {
            let children = parents.into_iter().flat_map(Self::children);
            children.filter(|child| child.kind() == *kind).map(Self::open).collect()
        })
    }

    /// Leaves out those of Spring and of XML itself.
    pub fn attributes(self) -> impl Iterator<Item = (&'a str, Place<'a>)> {
        let own: &[_] = match self.node.tag_name().name() {
            "bean" => &["id", "class"],
            "property" => &["name"],
            _ => &["id", "schemaLocation"],
        };
        let attributes = self.node.attributes().filter(|it| !own.contains(&it.name()));
        attributes.map(move |it| (it.name(), Place { file: self.file, at: it.range().start }))
    }

    /// Reads an attribute, with its placeholders filled in. If they cannot be, that is noted.
    pub fn get(self, name: &'static str) -> Option<Setting<'a>> {
        let attribute = self.node.attributes().find(|it| it.name() == name).or_else(|| {
            let is_it = |it: &Self| it.node.has_attribute("value") && it.kind() == name;
            self.children().find(is_it)?.open().node.attribute_node("value")
        })?;
        let place = Place { file: self.file, at: attribute.range().start };
        place.mark_read();
        Setting::new(name, place, attribute.value())
    }

    pub fn flag(self, name: &'static str) -> Option<bool> {
        self.get(name)?.parse("true or false", |text| match &*text.to_lowercase() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        })
    }
}

pub struct Setting<'a> {
    pub name: &'static str,
    pub place: Place<'a>,
    pub text: String,
}

impl<'a> Setting<'a> {
    pub fn new(name: &'static str, place: Place<'a>, raw: &str) -> Option<Self> {
        let expanded = place.file.placeholders.borrow().expand(raw);
        let mut setting = Self { name, place, text: String::new() };
        match expanded {
            Ok(text) if text.contains("#{") => setting.leave("it is a Spring expression"),
            Ok(text) if text.contains(char::REPLACEMENT_CHARACTER) => {
                setting.leave("it is not in the encoding that the file declares");
            }
            Ok(text) => {
                setting.text = text.trim().into();
                return Some(setting);
            }
            Err(why) => setting.leave(why),
        }
        None
    }

    pub fn leave(&self, why: impl Display) {
        self.place.note(format_args!("{} is not carried over: {why}", self.name));
    }

    pub fn parse<T>(&self, form: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let parsed = parse(&self.text);
        if parsed.is_none() {
            self.leave(format_args!("it is not {form}"));
        }
        parsed
    }

    /// As a Kubernetes quantity. Zero, which ActiveMQ takes for no limit, is `None`.
    pub fn size(&self) -> Option<String> {
        let bytes = self.parse("a size, such as \"64 mb\"", |text| {
            let (text, units) = (text.to_lowercase(), ["", "k", "m", "g"]);
            let number = text.trim_end_matches(|it: char| !it.is_ascii_digit());
            let unit = text[number.len()..].trim_start();
            let power =
                units.iter().position(|it| *it == unit.strip_suffix('b').unwrap_or(unit))?;
            number.parse::<u64>().ok()?.checked_mul(1 << (10 * power))
        });
        let bytes = bytes.filter(|bytes| *bytes > 0)?;
        let power = (bytes.trailing_zeros() as usize / 10).min(4);
        Some(format!("{}{}", bytes >> (10 * power), ["", "Ki", "Mi", "Gi", "Ti"][power]))
    }
}

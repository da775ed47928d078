//! Finds the values of a file's placeholders.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use super::xml::{Element, File, Setting};
use crate::commands::import::files;

/// The environment is not asked, since it is not that of ActiveMQ's machine.
pub fn load<'a>(file: &'a File<'a>, defined: &[(String, String)]) {
    let path = std::path::absolute(file.path).unwrap_or_default();
    let folder = path.parent().unwrap_or(&path);
    let base = folder.parent().unwrap_or(folder);
    let add = |values: HashMap<String, String>| {
        let known = &mut file.placeholders.borrow_mut().0;
        values.into_iter().for_each(|(name, value)| _ = known.entry(name).or_insert(value));
    };
    add(defined.iter().cloned().collect());
    // ActiveMQ's start script sets these.
    let folders = [("conf", folder), ("base", base), ("home", base)];
    add(folders.map(|(name, it)| (format!("activemq.{name}"), it.display().to_string())).into());
    for element in file.root().children() {
        let kind = element.kind();
        if kind.ends_with("PlaceholderConfigurer") || kind == "property-placeholder" {
            add(values_of(element.open(), folder));
        }
    }
}

/// A configurer's own values, and over them those of each of its files.
fn values_of(configurer: Element, folder: &Path) -> HashMap<String, String> {
    let mut values = HashMap::new();
    for prop in configurer.all(&["properties", "props", "prop"]) {
        if let Some(key) = prop.get("key") {
            values.insert(key.text, prop.node.text().unwrap_or_default().trim().into());
        }
    }
    let mut locations = Vec::new();
    for name in ["location", "locations"] {
        locations.extend(configurer.get(name));
        for value in configurer.all(&[name, "value"]) {
            locations.extend(Setting::new(name, value.place(), value.node.text().unwrap_or("")));
        }
    }
    for setting in locations {
        for location in setting.text.split(',') {
            match find(location.trim(), folder).and_then(|path| files::properties(&path)) {
                Ok(more) => values.extend(more),
                Err(why) => setting.place.note(format_args!("its properties are not read: {why}")),
            }
        }
    }
    values
}

/// Where the location says, or else beside the XML file, to which it may have been copied.
fn find(location: &str, folder: &Path) -> Result<PathBuf, String> {
    let prefixes = ["file://", "file:", "classpath:", "classpath*:"];
    let path = prefixes.iter().find_map(|it| location.strip_prefix(it)).unwrap_or(location);
    let name =
        path.split('?').next().unwrap_or(path).rsplit(['/', '\\', '@']).next().unwrap_or(path);
    let found = [folder.join(name), folder.join(path)].into_iter().rfind(|it| it.is_file());
    found.ok_or_else(|| format!("put {name} beside this file"))
}

//! Reads ActiveMQ's files. They hold passwords, so no error quotes them.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use encoding_rs::{UTF_8, WINDOWS_1252};
use java_properties::PropertiesIter;

const MAX_FILE_BYTES: usize = 4 << 20;

pub fn read(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read = |file: File| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes);
    match File::open(path).and_then(read) {
        Ok(length) if length <= MAX_FILE_BYTES => Ok(bytes),
        Ok(_) => Err(format!("{} is larger than {} MiB", path.display(), MAX_FILE_BYTES >> 20)),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

/// A Java properties file, in UTF-8 or Java's own Latin-1.
pub fn properties(path: &Path) -> Result<HashMap<String, String>, String> {
    let (bytes, mut properties) = (read(path)?, HashMap::new());
    let encoding = if str::from_utf8(&bytes).is_ok() { UTF_8 } else { WINDOWS_1252 };
    let text = encoding.decode(&bytes).0;
    let mut lines = PropertiesIter::new_with_encoding(text.as_bytes(), UTF_8);
    match lines.read_into(|name, value| _ = properties.insert(name, value)) {
        Ok(()) => Ok(properties),
        Err(error) => {
            let line = error.line_number().unwrap_or(1);
            Err(format!("{}:{line}: this is no line of a properties file", path.display()))
        }
    }
}

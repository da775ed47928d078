//! Keys and certificates as files: `ca.crt` for clients, `brokers/NAME` for each broker, and a JSON
//! file for each of the rest.

use std::{
    fs::{self, DirBuilder},
    io::ErrorKind,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use spanmq_control::pki::{Files, Inventory, Location};
use spanmq_tls::{CA_FILE, CERTIFICATE_FILE, KEY_FILE};

use super::folder::replace_file;

#[derive(Clone)]
pub struct Secrets(PathBuf);

/// Where a location's files are.
enum Place {
    Folder(PathBuf, &'static [&'static str]),
    /// In one file, so that they change at one moment.
    Json(&'static str),
}

impl Secrets {
    pub fn within(data: &Path) -> Self {
        Self(data.join("tls"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn of_broker(&self, name: &str) -> PathBuf {
        self.0.join("brokers").join(name)
    }

    fn place(&self, location: &Location) -> Place {
        match location {
            Location::Authority => Place::Json("authority.json"),
            Location::Sites => Place::Json("sites.json"),
            Location::Agent => Place::Json("agent.json"),
            Location::Bundle => Place::Folder(self.0.clone(), &[CA_FILE]),
            Location::Broker(name) => {
                Place::Folder(self.of_broker(name), &[CERTIFICATE_FILE, KEY_FILE, CA_FILE])
            }
        }
    }

    /// A missing file is left out, and so made again.
    pub fn read(&self, locations: impl IntoIterator<Item = Location>) -> Result<Inventory> {
        let text = |path: PathBuf| match fs::read(&path) {
            Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
        };
        let mut inventory = Inventory::default();
        for location in locations {
            let mut files = Files::new();
            match self.place(&location) {
                Place::Folder(folder, names) => {
                    for name in names {
                        files.extend(text(folder.join(name))?.map(|it| (name.to_string(), it)));
                    }
                }
                // Its reader takes a damaged file for one with the wrong contents, not for none.
                Place::Json(name) => {
                    files.extend(text(self.0.join(name))?.into_iter().flat_map(|it| {
                        serde_json::from_str(&it)
                            .unwrap_or_else(|_| Files::from([(name.into(), it)]))
                    }))
                }
            }
            inventory.0.insert(location, files);
        }
        Ok(inventory)
    }

    pub fn write(&self, location: &Location, files: &Files) -> Result<()> {
        let (folder, files) = match self.place(location) {
            Place::Folder(folder, _) => (folder, files.clone()),
            Place::Json(name) => {
                (self.0.clone(), [(name.into(), serde_json::to_string(files)?)].into())
            }
        };
        (DirBuilder::new().recursive(true).mode(0o700).create(&folder))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        files.iter().try_for_each(|(name, text)| replace_file(&folder, name, text))
    }
}

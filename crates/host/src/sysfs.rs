//! The small files of `/sys` and `/proc`.
//!
//! Most functions here read a file that is missing, empty, odd or unreadable as `None`. Those whose names start with
//! `try_` tell an unreadable file from a missing one, and are for the facts that a decision rests on.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    str::FromStr,
};

use gpudra_model::{Problem, Reason};

/// A file or folder is there, and the kernel would not say what is in it.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}", path.display())]
#[non_exhaustive]
pub struct ReadError {
    pub path: PathBuf,
    pub source: io::Error,
}

/// Takes the result of reading `path`, and turns a missing file into `None`.
fn unless_missing<T>(path: &Path, result: io::Result<T>) -> Result<Option<T>, ReadError> {
    match result {
        Ok(content) => Ok(Some(content)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(source) => Err(ReadError { path: path.to_owned(), source }),
    }
}

/// `None` if the file is missing or empty.
pub fn try_text(path: impl AsRef<Path>) -> Result<Option<String>, ReadError> {
    let path = path.as_ref();
    let bytes = unless_missing(path, fs::read(path))?.unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

/// `None` if the file is missing, or holds something else than a `T`.
pub fn try_value<T: FromStr>(path: impl AsRef<Path>) -> Result<Option<T>, ReadError> {
    Ok(try_text(path)?.and_then(|text| text.parse().ok()))
}

pub fn text(path: impl AsRef<Path>) -> Option<String> {
    try_text(path).unwrap_or_default()
}

pub fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

pub fn hex(path: impl AsRef<Path>) -> Option<u32> {
    u32::from_str_radix(text(path)?.trim_start_matches("0x"), 16).ok()
}

/// The last part of the path that a link leads to.
pub fn link_name(link: impl AsRef<Path>) -> Option<String> {
    let target = fs::read_link(link).ok()?;
    Some(target.file_name()?.to_str()?.to_owned())
}

/// The names in a folder, sorted.
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    try_names(dir.as_ref()).unwrap_or_default()
}

fn try_names(dir: &Path) -> Result<Vec<String>, ReadError> {
    let listing = fs::read_dir(dir).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
    let entries = unless_missing(dir, listing)?.unwrap_or_default();
    let mut names: Vec<_> = entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    Ok(names)
}

/// The entries of a folder that are called `<prefix><number>`, in order: `card1`, but not `card1-DP-1`.
pub fn numbered(dir: impl AsRef<Path>, prefix: &str) -> Vec<(u32, PathBuf)> {
    try_numbered(dir, prefix).unwrap_or_default()
}

/// A folder that is missing has no entries.
pub fn try_numbered(dir: impl AsRef<Path>, prefix: &str) -> Result<Vec<(u32, PathBuf)>, ReadError> {
    let dir = dir.as_ref();
    let mut entries = Vec::new();
    for name in try_names(dir)? {
        if let Some(number) = name.strip_prefix(prefix).and_then(|rest| rest.parse().ok()) {
            entries.push((number, dir.join(name)));
        }
    }
    entries.sort();
    Ok(entries)
}

/// Asks the kernel for a change. The error names the file and the kernel's answer.
pub fn write(path: &Path, value: &str) -> Result<(), Problem> {
    try_write(path, value).map_err(|error| write_failure(path, value, &error))
}

/// Like [`write()`], for a caller that tells the kernel's answers apart.
pub fn try_write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(format!("{value}\n").as_bytes())
}

pub fn write_failure(path: &Path, value: &str, error: &io::Error) -> Problem {
    Problem::new(Reason::SetupFailed, format!("writing {value} to {} failed: {error}", path.display()))
}

/// A file of `key=value`, `key value` or `key: value` lines.
pub struct Fields(String);

impl From<String> for Fields {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl Fields {
    pub fn read(path: impl AsRef<Path>) -> Self {
        Self(text(path).unwrap_or_default())
    }

    /// A file that is missing has no fields.
    pub fn try_read(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Ok(Self(try_text(path)?.unwrap_or_default()))
    }

    pub fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(['=', ' ', ':']))?;
        value.trim().parse().ok()
    }
}

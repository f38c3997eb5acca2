//! The small files of `/sys` and `/proc`. A file that is missing, empty or odd reads as `None`.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    str::FromStr,
};

use gpudra_model::{Problem, Reason};

pub fn text(path: impl AsRef<Path>) -> Option<String> {
    let bytes = fs::read(path).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
    (!text.is_empty()).then(|| text.to_owned())
}

pub fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

pub fn hex(path: impl AsRef<Path>) -> Option<u32> {
    u32::from_str_radix(text(path)?.trim_start_matches("0x"), 16).ok()
}

/// The names in a folder, sorted.
pub fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}

/// The entries of a folder that are called `<prefix><number>`, in order: `card1`, but not `card1-DP-1`.
pub fn numbered(dir: impl AsRef<Path>, prefix: &str) -> Vec<(u32, PathBuf)> {
    let entry = |name: &String| Some((name.strip_prefix(prefix)?.parse().ok()?, dir.as_ref().join(name)));
    let mut entries: Vec<_> = names(&dir).iter().filter_map(entry).collect();
    entries.sort();
    entries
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

    pub fn get<T: FromStr>(&self, key: &str) -> Option<T> {
        let value = self.0.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(['=', ' ', ':']))?;
        value.trim().parse().ok()
    }
}

//! glibc's `ld.so.cache`: a header, entries sorted by name, their strings, and extensions.

use std::cmp::Ordering;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;
/// Before glibc 2.32, a table in this older format comes first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;
const LITTLE_ENDIAN: u32 = 2;
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
/// The extension that names the `glibc-hwcaps` folders, to which entries refer by index.
const HWCAPS_TAG: u32 = 1;
/// A glibc library of this architecture's 64-bit kind.
const NATIVE: u32 = if cfg!(target_arch = "aarch64") { 0x0a03 } else { 0x0303 };
const MAX_STRING: usize = 4096;

#[derive(Default)]
pub(super) struct Cache<'a> {
    entries: Vec<Entry<'a>>,
    hwcaps: Vec<&'a [u8]>,
}

#[derive(PartialEq, Eq)]
struct Entry<'a> {
    flags: u32,
    name: &'a [u8],
    path: &'a [u8],
    /// The OS version and the hardware capabilities, which are passed on as they are.
    rest: &'a [u8],
}

impl<'a> Cache<'a> {
    pub(super) fn parse(file: &'a [u8]) -> Option<Self> {
        let number = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
        let start = match file.starts_with(OLD_MAGIC) {
            true => (OLD_HEADER + OLD_ENTRY * number(OLD_HEADER - 4)?).next_multiple_of(8),
            false => 0,
        };
        let table = file.get(start..).filter(|table| table.starts_with(MAGIC))?;
        // Entries can share a string, so a small file could otherwise stand for a huge one.
        let mut budget = 2 * file.len();
        let mut string = |at: usize| {
            let text = table.get(number(at)?..)?;
            let length = text.iter().take(MAX_STRING).position(|&byte| byte == 0)?;
            budget = budget.checked_sub(length)?;
            Some(&text[..length])
        };

        let mut cache = Self::default();
        for at in (0..number(start + 20)?).map(|index| start + HEADER + index * ENTRY) {
            let (flags, rest) = (number(at)? as u32, file.get(at + 12..at + ENTRY)?);
            cache.entries.push(Entry { flags, name: string(at + 4)?, path: string(at + 8)?, rest });
        }
        let extensions = number(start + 32)?;
        if extensions != 0 && number(extensions)? as u32 == EXTENSION_MAGIC {
            let sections = (0..number(extensions + 4)?).map(|index| extensions + 8 + index * 16);
            let mut sections = sections.take_while(|&at| at < file.len());
            if let Some(at) = sections.find(|&at| number(at) == Some(HWCAPS_TAG as usize)) {
                let (first, size) = (number(at + 8)?, number(at + 12)?);
                cache.hwcaps = (first..first + size).step_by(4).map(string).collect::<Option<_>>()?;
            }
        }
        Some(cache)
    }

    /// Adds libraries by name and path. Each comes before others of its name, which may be left over from another driver.
    pub(super) fn with(mut self, libraries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let entry = |(name, path)| Entry { flags: NATIVE, name, path, rest: &[0; 12] };
        let ours: Vec<_> = libraries.into_iter().map(entry).collect();
        self.entries.retain(|entry| !ours.contains(entry));
        self.entries.splice(..0, ours);
        self.entries.sort_by(|one, other| compare(other.name, one.name));
        self
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
        let (mut table, mut strings, first_string) = (Vec::new(), Vec::new(), HEADER + self.entries.len() * ENTRY);
        let mut store = |text: &[u8]| {
            let offset = first_string + strings.len();
            strings.extend(text.iter().chain(&[0]));
            offset as u32
        };
        for entry in &self.entries {
            table.extend(words(&[entry.flags, store(entry.name), store(entry.path)]).iter().chain(entry.rest));
        }
        let hwcaps = words(&self.hwcaps.iter().map(|name| store(name)).collect::<Vec<_>>());
        strings.resize(strings.len().next_multiple_of(4), 0);

        let at = if hwcaps.is_empty() { 0 } else { (first_string + strings.len()) as u32 };
        let header = words(&[self.entries.len() as u32, strings.len() as u32, LITTLE_ENDIAN, at, 0, 0, 0]);
        let mut file = [MAGIC, &header, &table, &strings].concat();
        if at != 0 {
            file.extend([words(&[EXTENSION_MAGIC, 1, HWCAPS_TAG, 0, at + 24, hwcaps.len() as u32]), hwcaps].concat());
        }
        file
    }
}

/// The order that the loader's binary search relies on: a run of digits is a number, and comes after any other byte.
fn compare(one: &[u8], other: &[u8]) -> Ordering {
    fn parts(name: &[u8]) -> impl Iterator<Item = (bool, usize, &[u8])> {
        name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit()).map(|part| {
            let significant = &part[part.iter().take_while(|&&byte| byte == b'0').count()..];
            (part[0].is_ascii_digit(), significant.len(), significant)
        })
    }
    parts(one).cmp(parts(other))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_machines_cache_is_in_our_order_and_survives_a_rewrite() {
        let file = std::fs::read("/etc/ld.so.cache").unwrap();
        let mut cache = Cache::parse(&file).unwrap();
        assert!(
            cache.entries.len() > 5 && cache.entries.is_sorted_by(|one, other| compare(one.name, other.name).is_ge())
        );
        cache.hwcaps.push(b"x86-64-v3");
        let written = cache.to_bytes();
        let again = Cache::parse(&written).unwrap();
        assert!(again.entries == cache.entries && again.hwcaps == cache.hwcaps);
    }

    #[test]
    fn no_damage_to_a_cache_panics() {
        let libraries: [(&[u8], &[u8]); 2] =
            [(b"liba.so.1", b"/usr/lib/liba.so.1"), (b"libb.so.10", b"/usr/lib/libb.so.10")];
        let file = Cache { hwcaps: vec![b"v2"], ..Cache::default() }.with(libraries).to_bytes();
        let mut refused = 0;
        for (index, byte) in (0..file.len()).flat_map(|index| [0, 1, 0xff].map(|byte| (index, byte))) {
            let mut damaged = file.clone();
            damaged[index] = byte;
            for bytes in [&damaged[..], &file[..index]] {
                refused += usize::from(Cache::parse(bytes).map(|cache| cache.with(libraries).to_bytes()).is_none());
            }
        }
        assert!(refused > file.len());
    }
}

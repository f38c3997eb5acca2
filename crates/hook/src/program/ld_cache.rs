//! glibc's `ld.so.cache`: a header, entries sorted by name, their strings, and extensions.

use std::cmp::Ordering;

use super::bytes::u32_at;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER: usize = 48;
const ENTRY: usize = 24;
/// Where the header has the number of entries, and the offset of the extensions.
const COUNT_AT: usize = 20;
const EXTENSIONS_AT: usize = 32;
/// Before glibc 2.32, a table in this older format comes first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER: usize = 16;
const OLD_ENTRY: usize = 12;
const LITTLE_ENDIAN: u32 = 2;
const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
/// The extensions start with their magic number and their count. Each then has a tag, flags, an offset and a size.
const EXTENSIONS_HEADER: usize = 8;
const EXTENSION: usize = 16;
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
    /// `None` if the file is damaged.
    pub(super) fn parse(file: &'a [u8]) -> Option<Self> {
        let mut parser = Parser::new(file)?;
        let entries = parser.entries()?;
        let hwcaps = parser.hwcaps()?;
        Some(Self { entries, hwcaps })
    }

    /// Adds libraries by name and path. Each comes before others of its name, which may be left over from another driver.
    pub(super) fn with(mut self, libraries: impl IntoIterator<Item = (&'a [u8], &'a [u8])>) -> Self {
        let entry = |(name, path)| Entry { flags: NATIVE, name, path, rest: &[0; 12] };
        let ours: Vec<_> = libraries.into_iter().map(entry).collect();
        self.entries.retain(|entry| !ours.contains(entry));
        self.entries.splice(..0, ours);
        // The sort is stable, so ours stay first among those of one name.
        self.entries.sort_by(|one, other| compare(other.name, one.name));
        self
    }

    pub(super) fn to_bytes(&self) -> Vec<u8> {
        let strings_start = HEADER + self.entries.len() * ENTRY;
        let mut strings = Vec::new();
        let mut store = |text: &[u8]| {
            let offset = strings_start + strings.len();
            strings.extend(text);
            strings.push(0);
            offset as u32
        };
        let mut table = Vec::new();
        for entry in &self.entries {
            table.extend(words(&[entry.flags, store(entry.name), store(entry.path)]));
            table.extend(entry.rest);
        }
        let hwcaps: Vec<_> = self.hwcaps.iter().map(|name| store(name)).collect();
        strings.resize(strings.len().next_multiple_of(4), 0);

        let extensions_start = if hwcaps.is_empty() { 0 } else { (strings_start + strings.len()) as u32 };
        let mut file = MAGIC.to_vec();
        file.extend(words(&[self.entries.len() as u32, strings.len() as u32, LITTLE_ENDIAN, extensions_start]));
        file.resize(HEADER, 0);
        file.extend(table);
        file.extend(strings);
        if !hwcaps.is_empty() {
            let data = words(&hwcaps);
            let data_start = extensions_start + (EXTENSIONS_HEADER + EXTENSION) as u32;
            file.extend(words(&[EXTENSION_MAGIC, 1]));
            file.extend(words(&[HWCAPS_TAG, 0, data_start, data.len() as u32]));
            file.extend(data);
        }
        file
    }
}

/// Each of its methods gives `None` if the file is damaged.
struct Parser<'a> {
    file: &'a [u8],
    /// Where the header of the current format starts. The offsets of strings count from there.
    start: usize,
    /// How many more bytes of strings may be read. Entries can share a string, so a small file could otherwise stand
    /// for a huge one.
    budget: usize,
}

impl<'a> Parser<'a> {
    fn new(file: &'a [u8]) -> Option<Self> {
        let mut start = 0;
        if file.starts_with(OLD_MAGIC) {
            let old_count = u32_at(file, OLD_HEADER - 4)? as usize;
            start = (OLD_HEADER + OLD_ENTRY * old_count).next_multiple_of(8);
        }
        file.get(start..)?.starts_with(MAGIC).then_some(Self { file, start, budget: 2 * file.len() })
    }

    fn entries(&mut self) -> Option<Vec<Entry<'a>>> {
        let mut entries = Vec::new();
        for index in 0..self.number(self.start + COUNT_AT)? {
            let at = self.start + HEADER + index * ENTRY;
            entries.push(Entry {
                flags: u32_at(self.file, at)?,
                name: self.string(at + 4)?,
                path: self.string(at + 8)?,
                rest: self.file.get(at + 12..at + ENTRY)?,
            });
        }
        Some(entries)
    }

    fn hwcaps(&mut self) -> Option<Vec<&'a [u8]>> {
        let extensions = self.number(self.start + EXTENSIONS_AT)?;
        if extensions == 0 || u32_at(self.file, extensions)? != EXTENSION_MAGIC {
            return Some(Vec::new());
        }
        for index in 0..self.number(extensions + 4)? {
            let at = extensions + EXTENSIONS_HEADER + index * EXTENSION;
            let Some(tag) = u32_at(self.file, at) else { break };
            if tag == HWCAPS_TAG {
                let data_start = self.number(at + 8)?;
                let data_end = data_start + self.number(at + 12)?;
                return (data_start..data_end).step_by(4).map(|at| self.string(at)).collect();
            }
        }
        Some(Vec::new())
    }

    fn number(&self, at: usize) -> Option<usize> {
        Some(u32_at(self.file, at)? as usize)
    }

    /// The string whose offset is stored at `at`.
    fn string(&mut self, at: usize) -> Option<&'a [u8]> {
        let text = self.file.get(self.start + self.number(at)?..)?;
        let length = text.iter().take(MAX_STRING).position(|&byte| byte == 0)?;
        self.budget = self.budget.checked_sub(length)?;
        Some(&text[..length])
    }
}

fn words(numbers: &[u32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

/// The order that the loader's binary search relies on: a run of digits is a number, and comes after any other byte.
fn compare(one: &[u8], other: &[u8]) -> Ordering {
    parts(one).cmp(parts(other))
}

/// One piece of a name. Pieces sort by their kind first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part<'a> {
    Byte(u8),
    /// It has no leading zeros, so the longer of two is the larger.
    Number {
        length: usize,
        digits: &'a [u8],
    },
}

fn parts(name: &[u8]) -> impl Iterator<Item = Part<'_>> {
    name.chunk_by(|one, next| one.is_ascii_digit() && next.is_ascii_digit()).map(|part| match *part {
        [byte] if !byte.is_ascii_digit() => Part::Byte(byte),
        _ => {
            let zeros = part.iter().take_while(|&&digit| digit == b'0').count();
            let digits = &part[zeros..];
            Part::Number { length: digits.len(), digits }
        }
    })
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

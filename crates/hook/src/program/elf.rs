//! Reads one note of a library. An image's author chose the file, so each read has a small limit.

use std::{fs::File, os::unix::fs::FileExt};

use super::{
    bytes::{u16_at, u32_at, u64_at},
    error::Error,
};

/// The magic number, then 64-bit and little-endian.
const IDENTITY: &[u8] = b"\x7fELF\x02\x01";
const MACHINE: u16 = if cfg!(target_arch = "aarch64") { 183 } else { 62 };
const HEADER: usize = 64;
const SECTION_HEADER: usize = 64;
const SHT_NOTE: u32 = 7;
const NOTE_HEADER: usize = 12;
const MAX_NOTE: u64 = 64 << 10;

pub(super) struct Elf {
    file: File,
    header: [u8; HEADER],
}

impl Elf {
    /// Refuses a file that is not for this architecture.
    pub(super) fn native(file: File) -> Result<Self, Error> {
        let mut header = [0; HEADER];
        let is_whole = file.read_exact_at(&mut header, 0).is_ok();
        if !is_whole || !header.starts_with(IDENTITY) || u16_at(&header, 18) != Some(MACHINE) {
            return Err(Error::ForeignLibrary);
        }
        Ok(Self { file, header })
    }

    /// The text of the note in the section called `section`, if it is there, is whole, and belongs to `owner`.
    pub(super) fn note(&self, section: &str, owner: &str) -> Option<String> {
        let bytes = self.note_section(section)?;
        let owner_size = u32_at(&bytes, 0)? as usize;
        let text_size = u32_at(&bytes, 4)? as usize;
        let text_start = NOTE_HEADER + owner_size.next_multiple_of(4);
        let string = |start: usize, size: usize| {
            let text = str::from_utf8(bytes.get(start..start + size)?).ok()?;
            Some(text.trim_end_matches('\0'))
        };
        if string(NOTE_HEADER, owner_size)? != owner {
            return None;
        }
        string(text_start, text_size).map(str::to_owned)
    }

    fn note_section(&self, name: &str) -> Option<Vec<u8>> {
        let table_offset = u64_at(&self.header, 40)?;
        let count = usize::from(u16_at(&self.header, 60)?);
        let names_index = usize::from(u16_at(&self.header, 62)?);
        let table = self.read(table_offset, count * SECTION_HEADER)?;
        let names_offset = u64_at(table.get(names_index * SECTION_HEADER..)?, 24)?;

        let wanted = format!("{name}\0").into_bytes();
        let name_of = |section: &[u8]| self.read(names_offset.checked_add(u32_at(section, 0)?.into())?, wanted.len());
        let mut notes = table.chunks(SECTION_HEADER).filter(|section| u32_at(section, 4) == Some(SHT_NOTE));
        let section = notes.find(|section| name_of(section).as_ref() == Some(&wanted))?;
        let offset = u64_at(section, 24)?;
        let size = u64_at(section, 32)?.min(MAX_NOTE);
        self.read(offset, size as usize)
    }

    fn read(&self, offset: u64, size: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; size];
        self.file.read_exact_at(&mut bytes, offset).ok()?;
        Some(bytes)
    }
}

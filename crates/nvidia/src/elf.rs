//! What the loader reads of a library.

use std::{fs::File, path::Path};

use object::{
    NativeEndian, ReadCache, ReadRef,
    elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME, DT_STRTAB, EM_AARCH64, EM_X86_64, FileHeader64, PT_LOAD},
    read::elf::{Dyn, FileHeader, ProgramHeader},
};

/// A search path of a store-based system names a long folder for each dependency.
const MAX_STRING: u64 = 4096;

pub(crate) struct Library {
    /// The name that programs load it by.
    pub(crate) soname: Option<String>,
    /// The libraries that it needs, by name or by path.
    pub(crate) needed: Vec<String>,
    /// The folders in which it asks the loader to look for them. They may contain `$ORIGIN`.
    pub(crate) runpath: Vec<String>,
}

/// Reads the headers of a shared library. Anything else, such as a 32-bit copy, gives `None`.
pub(crate) fn native_library(path: &Path) -> Option<Library> {
    if !path.is_file() {
        return None;
    }
    let data = &ReadCache::new(File::open(path).ok()?);
    let header = FileHeader64::<NativeEndian>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    if header.e_machine(endian) != if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 } {
        return None;
    }
    let segments = header.program_headers(endian, data).ok()?;
    let dynamic = segments.iter().find_map(|segment| segment.dynamic(endian, data).ok()?)?;

    let values = |tag| dynamic.iter().filter(move |entry| entry.d_tag(endian) == tag).map(|entry| entry.d_val(endian));
    let string_table = values(DT_STRTAB).next();
    // The table is given by its address in memory, and a stripped file has only its segments to translate that.
    let string = |index: u64| {
        let address = string_table?.checked_add(index)?;
        let (start, end) = segments.iter().filter(|segment| segment.p_type(endian) == PT_LOAD).find_map(|segment| {
            let (offset, size) = segment.file_range(endian);
            let within = address.checked_sub(segment.p_vaddr(endian)).filter(|&within| within < size)?;
            Some((offset.checked_add(within)?, offset.checked_add(size.min(within.saturating_add(MAX_STRING)))?))
        })?;
        str::from_utf8(data.read_bytes_at_until(start..end, 0).ok()?).ok()
    };

    // The soname becomes a file name in containers.
    let soname = values(DT_SONAME).find_map(string).filter(|name| name.starts_with("lib") && !name.contains('/'));
    let runpath = values(DT_RUNPATH).chain(values(DT_RPATH)).find_map(string);
    Some(Library {
        soname: soname.map(str::to_owned),
        needed: values(DT_NEEDED).filter_map(string).map(str::to_owned).collect(),
        runpath: runpath.into_iter().flat_map(|folders| folders.split(':')).map(str::to_owned).collect(),
    })
}

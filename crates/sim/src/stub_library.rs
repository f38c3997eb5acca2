//! The smallest shared library that glibc and musl will load: a soname, and nothing else.

const HEADER: u64 = 64;
const SEGMENT: u64 = 56;
const SYMBOL: u64 = 24;

pub(crate) fn stub_library(soname: &str) -> Vec<u8> {
    // Where each table starts in the file.
    let dynamic = HEADER + 3 * SEGMENT;
    let hash = dynamic + 7 * 16;
    let symbols = hash + 16;
    let strings = symbols + SYMBOL;
    let strings_size = soname.len() as u64 + 2;

    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let mut put = |width: usize, values: &[u64]| {
        for value in values {
            file.extend_from_slice(&value.to_le_bytes()[..width]);
        }
    };
    put(2, &[3, if cfg!(target_arch = "aarch64") { 183 } else { 62 }]); // ET_DYN, and the machine
    put(4, &[1]);
    put(8, &[0, HEADER, 0]); // no entry point, the segments, no sections
    put(4, &[0]);
    put(2, &[HEADER, SEGMENT, 3, 0, 0, 0]);
    // PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, each readable and writable.
    for (kind, start, size, align) in
        [(1, 0, strings + strings_size, 0x10000), (2, dynamic, hash - dynamic, 8), (0x6474_e551, 0, 0, 16)]
    {
        put(4, &[kind, 6]);
        put(8, &[start, start, start, size, size, align]);
    }
    // DT_SONAME, DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL.
    put(8, &[14, 1, 4, hash, 5, strings, 6, symbols, 10, strings_size, 11, SYMBOL, 0, 0]);
    put(4, &[1, 1, 0, 0]); // one empty bucket
    put(8, &[0, 0, 0]); // the null symbol
    file.extend(format!("\0{soname}\0").bytes());
    file
}

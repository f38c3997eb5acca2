/// Whether NVIDIA's Xid Catalog blames the GPU, and not the application, for this error.
///
/// 79 (off the bus) and 154 (recovery action changed) are left out: what they announce is read from the GPU itself.
pub(crate) fn is_fatal(xid: u32) -> bool {
    matches!(xid, 46 | 48 | 54 | 62 | 64 | 74 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143..=150 | 155 | 156 | 158)
}

/// Whether the number alone cannot tell a harmless case from a fatal one.
///
/// The catalogue has 94 rules for 144 to 150, and half of them say to ignore the error. It wants a reset for 109, and
/// NVIDIA's own plugins take that for an application's fault.
pub(crate) fn is_ambiguous(xid: u32) -> bool {
    matches!(xid, 109 | 144..=150)
}

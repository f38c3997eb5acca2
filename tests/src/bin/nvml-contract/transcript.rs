//! One line for each call: `FUNCTION ABOUT -> CODE VALUES`.

use std::{
    ffi::c_char,
    fmt::{Debug, Display},
};

/// `call!(nvml.nvmlFunction(arguments))` makes the call if the library has the function.
macro_rules! call {
    ($nvml:ident . $function:ident ($($argument:expr),*)) => {{
        // SAFETY: the signature is nvml.h's. Each pointer is to a live value of its type, or is null or a stale handle
        // where nvml.h names an error for that.
        let code = $nvml.$function.as_ref().ok().map(|function| unsafe { function($($argument),*) });
        $crate::transcript::Call { label: stringify!($function).into(), code }
    }};
}

/// A C struct with every field zero.
macro_rules! zeroed {
    ($type:ty) => {
        // SAFETY: NVML's structs hold only numbers, handles and arrays of those, for which zero is valid.
        unsafe { std::mem::zeroed::<$type>() }
    };
}

#[must_use]
pub(crate) struct Call {
    pub(crate) label: String,
    /// `None` if the library lacks the function.
    pub(crate) code: Option<u32>,
}

impl Call {
    pub(crate) fn about(self, what: impl Display) -> Self {
        Self { label: format!("{} {what}", self.label), ..self }
    }

    pub(crate) fn succeeded(&self) -> bool {
        self.code == Some(0)
    }

    /// Prints the line, with the values if the call has filled them.
    pub(crate) fn show(self, values: impl Debug) {
        if self.succeeded() {
            println!("{} -> 0 {values:?}", self.label);
        } else {
            self.done();
        }
    }

    pub(crate) fn done(self) {
        match self.code {
            Some(code) => println!("{} -> {code}", self.label),
            None => println!("{} -> absent", self.label),
        }
    }

    /// For a call whose answer comes from a control that the stand-in lacks. Only its presence can be compared.
    pub(crate) fn unjudged(self) {
        println!("{} -> {}", self.label, if self.code.is_some() { "present" } else { "absent" });
    }
}

pub(crate) fn text(buffer: &[c_char]) -> String {
    buffer.iter().take_while(|&&c| c != 0).map(|c| char::from(c.to_ne_bytes()[0])).collect()
}

/// The form of a UUID, whose digits each machine picks for itself.
pub(crate) fn uuid_form(uuid: &str) -> String {
    let (kind, digits) = uuid.split_once('-').unwrap_or_default();
    format!("{kind}-{}", digits.replace(|c: char| c.is_ascii_hexdigit(), "x"))
}

/// The `version` field of a versioned struct.
pub(crate) fn struct_version<T>(number: u32) -> u32 {
    size_of::<T>() as u32 | number << 24
}

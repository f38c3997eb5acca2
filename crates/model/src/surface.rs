//! A device's attributes and capacity, as selectors see them.

use std::{collections::BTreeMap, fmt};

use crate::{Version, plain_text};

/// The API server's limit, in bytes, on a string attribute.
const MAX_STRING: usize = 64;

/// A device as selectors see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Surface {
    pub attributes: BTreeMap<&'static str, Value>,
    pub capacity: BTreeMap<&'static str, u64>,
}

impl Surface {
    pub(crate) fn set_text(&mut self, name: &'static str, text: impl fmt::Display) {
        self.attributes.insert(name, Value::text(text));
    }

    /// What the machine did not tell is left out.
    pub(crate) fn set_if_known(&mut self, name: &'static str, value: Option<Value>) {
        if let Some(value) = value {
            self.attributes.insert(name, value);
        }
    }
}

/// The value of an attribute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Bool(bool),
    Int(i64),
    String(String),
    Version(Version),
}

impl Value {
    /// Hardware supplies these strings, and one that is too long would void the whole slice.
    pub(crate) fn text(text: impl fmt::Display) -> Self {
        let mut text = plain_text(&text.to_string());
        text.truncate(text.floor_char_boundary(MAX_STRING));
        Self::String(text)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::String(value) => value.fmt(f),
            Self::Version(value) => value.fmt(f),
        }
    }
}

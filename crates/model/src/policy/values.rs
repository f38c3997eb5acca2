//! The single values of a policy. Each is checked while it is read, so that an error can name its line.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, de::Error};
use wildmatch::WildMatchPattern;

use crate::text::from_text;

/// Far more than fit on any GPU.
const MAX_PROFILES: usize = 64;
const MAX_NAME: usize = 64;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ValueError {
    #[error("a profile or mode has at most {MAX_NAME} characters")]
    NameTooLong,
    #[error("`profiles` can have at most {MAX_PROFILES} entries, and has {0}")]
    TooManyProfiles(usize),
    #[error("a blank term matches no GPU; fill it in or remove it")]
    BlankTerm,
    #[error("{text:?} is not a whole number from {min} to {max}")]
    NotInRange { text: String, min: u32, max: u32 },
}

/// A section whose entries are all commented out is null.
pub(super) fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A term that is left blank must not quietly match every GPU.
pub(super) fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

/// The name of a profile or a mode. Each GPU that lacks it repeats it in a message, so it has to be short.
struct Name(String);

impl FromStr for Name {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.len() > MAX_NAME {
            return Err(ValueError::NameTooLong);
        }
        Ok(Self(text.into()))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

pub(super) fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Name::deserialize(deserializer).map(|name| name.0)
}

pub(super) fn profiles<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<Name>::deserialize(deserializer)?;
    if names.len() > MAX_PROFILES {
        return Err(D::Error::custom(ValueError::TooManyProfiles(names.len())));
    }
    Ok(names.into_iter().map(|name| name.0).collect())
}

/// A term for a UUID or a product name. `*` stands for any text, and case does not count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Pattern(String);

impl Pattern {
    pub(super) fn matches(&self, text: &str) -> bool {
        // The wildcard for one character is NUL, which no name has, so that `?` stands for itself.
        WildMatchPattern::<'*', '\0'>::new(&self.0.to_lowercase()).matches(&text.to_lowercase())
    }
}

impl FromStr for Pattern {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        if text.is_empty() {
            return Err(ValueError::BlankTerm);
        }
        Ok(Self(text.into()))
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

/// A whole number within bounds, quoted or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Number<const MIN: u32, const MAX: u32>(pub(crate) u32);

impl<const MIN: u32, const MAX: u32> FromStr for Number<MIN, MAX> {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        match text.parse() {
            Ok(number) if (MIN..=MAX).contains(&number) => Ok(Self(number)),
            _ => Err(ValueError::NotInRange { text: text.into(), min: MIN, max: MAX }),
        }
    }
}

impl<'de, const MIN: u32, const MAX: u32> Deserialize<'de> for Number<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_star_is_special_in_a_pattern() {
        for (pattern, text, expected) in [
            ("nvidia*h100*", "NVIDIA H100 PCIe", true),
            ("*", "", true),
            ("h100", "NVIDIA H100", false),
            ("a*a", "a", false),
            ("?100", "H100", false),
            ("?100", "?100", true),
            ("[ah]100", "H100", false),
        ] {
            assert_eq!(Pattern(pattern.into()).matches(text), expected, "{pattern} {text}");
        }
    }
}

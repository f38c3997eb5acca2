use std::fmt;

/// A version in the strict semver form that the API server demands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
    pub patch: u32,
}

impl Version {
    pub const fn new(major: u32, minor: u32, patch: u32) -> Self {
        Self { major, minor, patch }
    }

    /// Reads the first three numbers of a vendor's version, which is rarely semver.
    pub fn from_vendor(text: &str) -> Option<Self> {
        let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut parts = numeric.split('.');
        let major = parts.next()?.parse().ok()?;
        let minor = parts.next().unwrap_or("0").parse().ok()?;
        let patch = parts.next().unwrap_or("0").parse().ok()?;
        Some(Self::new(major, minor, patch))
    }

    /// Reads a version as Kubernetes gives it, such as `v1.34.3-gke.1`.
    pub fn from_kubernetes(text: &str) -> Option<Self> {
        Self::from_vendor(text.trim_start_matches('v'))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vendor_versions_become_semver_or_nothing() {
        for (text, expected) in [
            ("545.23.08", Some("545.23.8")),
            ("515.57", Some("515.57.0")),
            ("6.19.14.31400000", Some("6.19.14")),
            ("6.8.5-custom", Some("6.8.5")),
            ("", None),
            ("backported to 5.15", None),
            ("1..2", None),
            ("99999999999.1", None),
        ] {
            assert_eq!(Version::from_vendor(text).map(|v| v.to_string()).as_deref(), expected, "{text}");
        }
    }
}

//! A Node's labels, as rules match on them.

use std::collections::BTreeMap;

pub(crate) type Labels = BTreeMap<String, String>;

pub(super) fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

//! The policy file. `docs/policy.md` describes it.

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Deserializer, de::Error};
use wildmatch::WildMatchPattern;

use crate::{Gpu, PciAddress, PciFunction, PciId, Reason, Share, Vendor, text::from_text, xid};

pub(crate) type Labels = BTreeMap<String, String>;

/// Far more than fit on any GPU.
const MAX_PROFILES: usize = 64;
const MAX_NAME: usize = 64;
const MAX_MESSAGE: usize = 600;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub struct Policy {
    api_version: Option<ApiVersion>,
    #[serde(deserialize_with = "or_empty")]
    gpus: Vec<GpuRule>,
    #[serde(deserialize_with = "or_empty")]
    nodes: Vec<NodeRule>,
    #[serde(deserialize_with = "or_empty")]
    pub(crate) health: HealthPolicy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum ApiVersion {
    #[serde(rename = "gpudra.dev/v1")]
    V1,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct GpuRule {
    r#match: GpuMatch,
    pub(crate) ignore: bool,
    pub(crate) shares: Option<Number<1, { Share::MOST }>>,
    /// Gives up claims for an amount of memory, to keep what only one device for each share can do.
    pub(crate) equal_shares: bool,
    pub(crate) partitions: Option<Partitions>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
struct GpuMatch {
    #[serde(deserialize_with = "given")]
    pci_address: Option<PciAddress>,
    #[serde(deserialize_with = "given")]
    pci_id: Option<PciId>,
    #[serde(deserialize_with = "given")]
    vendor: Option<Vendor>,
    #[serde(deserialize_with = "given")]
    uuid: Option<Pattern>,
    #[serde(deserialize_with = "given")]
    product_name: Option<Pattern>,
    node_labels: Labels,
}

/// A section whose entries are all commented out is null.
fn or_empty<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(deserializer: D) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// A term that is left blank must not quietly match every GPU.
fn given<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Partitions {
    OnDemand(bool),
    Profiles(#[serde(deserialize_with = "profiles")] Vec<String>),
    Mode(#[serde(deserialize_with = "name")] String),
    Count(Number<0, 255>),
}

/// The name of a profile or a mode. Each GPU that lacks it repeats it in a message, so it has to be short.
struct Name(String);

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > MAX_NAME {
            return Err(format!("a profile or mode has at most {MAX_NAME} characters"));
        }
        Ok(Self(text.into()))
    }
}

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        from_text(deserializer)
    }
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Name::deserialize(deserializer).map(|name| name.0)
}

fn profiles<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    let names = Vec::<Name>::deserialize(deserializer)?;
    if names.len() > MAX_PROFILES {
        let cause = format!("`profiles` can have at most {MAX_PROFILES} entries, and has {}", names.len());
        return Err(D::Error::custom(cause));
    }
    Ok(names.into_iter().map(|name| name.0).collect())
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct NodeRule {
    #[serde(default)]
    r#match: NodeMatch,
    expect_gpus: Number<0, 1024>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
struct NodeMatch {
    node_labels: Labels,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct HealthPolicy {
    ignore_xids: Vec<Number<1, 9999>>,
    fatal_xids: Vec<Number<1, 9999>>,
    ignore: Vec<Ignorable>,
    pub(crate) evict: bool,
}

/// The faults that leave a GPU reachable, so that one can choose to run on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
enum Ignorable {
    FatalXid,
    UncorrectedMemoryError,
    ResetRequired,
    RowRemapFailed,
    GpuWedged,
    FabricNotReady,
}

impl HealthPolicy {
    pub(crate) fn condemns(&self, xid: u32) -> bool {
        !self.ignore_xids.contains(&Number(xid)) && (xid::is_fatal(xid) || self.fatal_xids.contains(&Number(xid)))
    }

    /// Whether it leaves this XID to the driver's own call for a recovery.
    pub(crate) fn defers_to_driver(&self, xid: u32) -> bool {
        xid::is_ambiguous(xid) && !self.fatal_xids.contains(&Number(xid))
    }

    pub(crate) fn ignores(&self, reason: Reason) -> bool {
        self.ignore.iter().any(|ignored| format!("{ignored:?}") == reason.name())
    }
}

impl Policy {
    pub const MAX_BYTES: usize = 1 << 20;

    /// The error has the line and the cause.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        if bytes.len() > Self::MAX_BYTES {
            return Err("it is larger than 1 MiB".into());
        }
        check_encoding(bytes)?;
        let options = serde_saphyr::options! {
            with_snippet: false,
            budget: serde_saphyr::budget! { max_depth: 16, max_aliases: 10_000 },
            alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
        };
        let policy: Option<Self> = serde_saphyr::from_reader_with_options(bytes, options).map_err(|error| {
            let message = shortened(error.render_with_formatter(&serde_saphyr::UserMessageFormatter));
            match line_with_no_break_space(bytes) {
                Some(line) => {
                    format!("{message}; line {line} has a no-break space, which YAML does not take for a space")
                }
                None => message,
            }
        })?;
        Ok(policy.unwrap_or_default())
    }

    /// Whether the first rule that can match ignores the card, whatever its driver would say about it.
    pub(crate) fn ignores_unseen(&self, pci: &PciFunction, labels: &Labels) -> bool {
        let needs_driver = |rule: &GpuRule| rule.r#match.uuid.is_some() || rule.r#match.product_name.is_some();
        let mut possible = self.gpus.iter().filter(|rule| rule.r#match.fits_bus(pci, labels));
        possible.find(|rule| !(rule.ignore && needs_driver(rule))).is_some_and(|rule| rule.ignore)
    }

    pub(crate) fn rule_for(&self, gpu: &Gpu, labels: &Labels) -> GpuRule {
        let fits = |pattern: &Option<Pattern>, text: &Option<String>| {
            pattern.as_ref().is_none_or(|pattern| text.as_ref().is_some_and(|text| pattern.matches(text)))
        };
        let matches = |GpuRule { r#match: terms, .. }: &&GpuRule| {
            terms.fits_bus(&gpu.pci, labels)
                && fits(&terms.uuid, &gpu.uuid)
                && fits(&terms.product_name, &gpu.product_name)
        };
        self.gpus.iter().find(matches).cloned().unwrap_or_default()
    }

    pub(crate) fn expected_gpus(&self, labels: &Labels) -> u32 {
        self.nodes.iter().find(|rule| has_all(labels, &rule.r#match.node_labels)).map_or(0, |rule| rule.expect_gpus.0)
    }
}

/// The YAML reader refuses such a file too, but names neither the line nor the cause.
fn check_encoding(bytes: &[u8]) -> Result<(), String> {
    let is_utf16 = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
    match str::from_utf8(bytes) {
        Err(error) if !is_utf16 => {
            let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
            Err(format!("line {line} has a byte that is not UTF-8; save the file as UTF-8"))
        }
        _ => Ok(()),
    }
}

/// Text that is pasted from a web page has them, and no editor shows them. In a comment they do no harm.
fn line_with_no_break_space(bytes: &[u8]) -> Option<usize> {
    let has_one = |line: &str| line.chars().take_while(|&c| c != '#').any(|c| c == '\u{a0}');
    str::from_utf8(bytes).ok()?.lines().position(has_one).map(|index| index + 1)
}

/// A message may quote a value of any length. Its middle goes, because the cause and the line are at its end.
fn shortened(message: String) -> String {
    if message.len() <= MAX_MESSAGE {
        return message;
    }
    let head = &message[..message.floor_char_boundary(MAX_MESSAGE / 2)];
    let tail = &message[message.ceil_char_boundary(message.len() - MAX_MESSAGE / 2)..];
    format!("{head}…{tail}")
}

impl GpuMatch {
    fn fits_bus(&self, pci: &PciFunction, labels: &Labels) -> bool {
        self.pci_address.is_none_or(|address| address == pci.address)
            && self.pci_id.is_none_or(|id| id == pci.id)
            && self.vendor.is_none_or(|vendor| vendor == pci.vendor)
            && has_all(labels, &self.node_labels)
    }
}

fn has_all(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// A term for a UUID or a product name. `*` stands for any text, and case does not count.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Pattern(String);

impl Pattern {
    fn matches(&self, text: &str) -> bool {
        // The wildcard for one character is NUL, which no name has, so that `?` stands for itself.
        WildMatchPattern::<'*', '\0'>::new(&self.0.to_lowercase()).matches(&text.to_lowercase())
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() {
            return Err("a blank term matches no GPU; fill it in or remove it");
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
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number.map(Self).ok_or_else(|| format!("{text:?} is not a whole number from {MIN} to {MAX}"))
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
    use crate::fixtures::plain_gpu;

    const CLEAN: &str =
        "gpus:\n  - match: {pciAddress: \"0000:3b:00.0\", vendor: nvidia}\n    shares: 4\nnodes:\n  - expectGpus: 8\n";

    fn parse(text: &str) -> Result<Policy, String> {
        Policy::parse(text.as_bytes())
    }

    #[test]
    fn files_as_people_save_them_read_like_the_clean_one() {
        let clean = parse(CLEAN).unwrap();
        assert_eq!((clean.gpus[0].shares, clean.expected_gpus(&Labels::new())), (Some(Number(4)), 8));
        for variant in [
            CLEAN.replace('\n', "\r\n"),
            format!("\u{feff}---\n{CLEAN}"),
            CLEAN.replace("\"0000:3b:00.0\"", "3B:00.0"),
            CLEAN.replace("0000:3b", "00000000:3B"),
            CLEAN.replace(": 4", ": \"4\"").replace(": 8", ": '8'"),
            CLEAN.replace("nvidia", "NVIDIA"),
        ] {
            assert_eq!(parse(&variant).as_ref(), Ok(&clean), "{variant:?}");
        }
        let utf16: Vec<u8> = format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Policy::parse(&utf16), Ok(clean));
        for empty in ["", "# nothing yet\n", "{}\n", "gpus:\n"] {
            assert_eq!(parse(empty), Ok(Policy::default()), "{empty:?}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_line_and_cause() {
        for (from, to, line, cause) in [
            ("shares: 4", "share: 4", 3, "unknown field `share`"),
            ("shares: 4", "shares: 0", 3, "from 1 to 64"),
            ("3b:00.0", "3b", 2, "a PCI address such as"),
            ("\"0000:3b:00.0\"", "", 2, "null"),
            ("nvidia", "nvdia", 2, "nvidia, amd or intel"),
            ("shares: 4", "partitions: {mode: cpx, count: 2}", 3, "expected"),
            ("vendor: nvidia", "uuid: ''", 2, "blank term"),
            ("vendor: nvidia", "productName: ' '", 2, "blank term"),
            ("shares: 4", "shares:\u{a0}4", 3, "no-break space"),
            ("nodes:", "gpus:", 4, "duplicate"),
        ] {
            let error = parse(&CLEAN.replace(from, to)).unwrap_err();
            assert!(error.contains(&format!("line {line}")) && error.contains(cause), "{to}: {error}");
        }
    }

    #[test]
    fn a_byte_that_is_not_utf8_is_refused_with_its_line() {
        let error = Policy::parse(b"gpus:\n  # f\xfcr alle\n  - shares: 2\n").unwrap_err();
        assert!(error.contains("line 2") && error.contains("UTF-8"), "{error}");
    }

    #[test]
    fn huge_values_are_refused_in_few_words() {
        let long = "é".repeat(100_000);
        for (rule, cause) in [
            (format!("partitions: {{profiles: [{}]}}", "1g.10gb,".repeat(100_000)), "at most 64 entries"),
            (format!("partitions: {{profiles: [{long}]}}"), "at most 64 characters"),
            (format!("partitions: {{mode: {long}}}"), "at most 64 characters"),
            (format!("shares: {long}"), "from 1 to 64"),
        ] {
            let error = parse(&format!("gpus:\n  - {rule}\n")).expect_err(cause);
            assert!(error.len() < 1000 && error.contains(cause) && error.contains("line 2"), "{error:.1000}");
        }
    }

    #[test]
    fn oversized_deep_and_explosive_files_are_refused() {
        assert!(parse(&"#".repeat(Policy::MAX_BYTES + 1)).unwrap_err().contains("1 MiB"));
        assert!(parse(&format!("gpus: {}", "[".repeat(100_000))).is_err());
        let labels: Vec<_> = (0..2000).map(|n| format!("k{n}: v")).collect();
        let bomb =
            format!("gpus:\n- &a {{match: {{nodeLabels: {{{}}}}}}}\n{}", labels.join(", "), "- *a\n".repeat(5000));
        assert!(parse(&bomb).unwrap_err().contains("too complex"));
    }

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

    #[test]
    fn the_first_matching_rule_wins() {
        let policy = parse(
            "gpus:\n- {match: {uuid: gpu-abc}, shares: 2}\n- {match: {productName: \"*h100*\"}, ignore: true}\n\
             - {match: {nodeLabels: {spare: true}}, ignore: true}",
        )
        .unwrap();
        let h100 = Gpu { product_name: Some("NVIDIA H100 PCIe".into()), ..plain_gpu(1) };
        let (none, spare) = (Labels::new(), Labels::from([("spare".into(), "true".into())]));
        assert!(policy.rule_for(&h100, &none).ignore);
        assert!(!policy.rule_for(&Gpu { uuid: Some("GPU-ABC".into()), ..h100.clone() }, &spare).ignore);
        assert_eq!([&none, &spare].map(|labels| policy.rule_for(&plain_gpu(1), labels).ignore), [false, true]);
        assert!(!policy.ignores_unseen(&h100.pci, &spare), "the first rule may still want it");
    }
}

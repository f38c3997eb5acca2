//! The commands that are about the cluster, and their flags.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, ValueEnum};
use gpudra_explain::why::Workload;

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Show the cluster's GPUs, how they are cut up, and which pods hold them
    Status(StatusArgs),
    /// Say why a pod has no GPU, and what to do about it
    Why(WhyArgs),
    /// Rewrite manifests for HAMi or ComputeDomains into ones with claims; needs no cluster
    Convert(ConvertArgs),
    /// Keep new claims off one GPU
    Cordon(CordonArgs),
    /// Put a cordoned GPU back, and clear its faults whose end cannot be seen
    Uncordon(GpuArgs),
    /// Have a node drain one GPU and reset it; exits with 1 unless the GPU is healthy afterwards
    Reset(ResetArgs),
}

#[derive(Args)]
pub struct StatusArgs {
    /// Show only this node
    #[arg(value_parser = node_name)]
    pub(crate) node: Option<String>,
    /// Show only the nodes with these labels, as in pool=training,zone!=a
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub(crate) selector: Option<String>,
    /// Name only the pods of this namespace [default: of all]
    #[arg(short, long)]
    pub(crate) namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub(crate) output: Format,
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
}

#[derive(Args)]
pub struct WhyArgs {
    /// A pod, or what owns pods, as in job/trainer or deployment/web
    #[arg(value_name = "POD|KIND/NAME", value_parser = workload)]
    pub(crate) workload: Workload,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_parser = namespace)]
    pub(crate) namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT", default_value = "table")]
    pub(crate) output: Format,
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
}

#[derive(Args)]
pub struct ConvertArgs {
    /// Manifests in YAML or JSON; - is the standard input
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    pub(crate) filename: PathBuf,
}

#[derive(Args)]
pub struct GpuArgs {
    #[arg(value_parser = node_name)]
    pub(crate) node: String,
    /// The GPU's name, PCI address or UUID, or the name of one of its devices
    pub(crate) gpu: String,
    #[command(flatten)]
    pub(crate) cluster: ClusterArgs,
}

#[derive(Args)]
pub struct CordonArgs {
    #[command(flatten)]
    pub(crate) gpu: GpuArgs,
    /// Why, for whoever reads `status`
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    pub(crate) reason: Option<String>,
}

#[derive(Args)]
pub struct ResetArgs {
    #[command(flatten)]
    pub(crate) gpu: GpuArgs,
    /// How long to wait for the outcome; the request stands after that
    #[arg(long, value_name = "TIME", default_value = "30m", value_parser = period)]
    pub(crate) timeout: Duration,
}

// Flags of every command that talks to the API server. A doc comment would become each command's help.
#[derive(Args)]
pub struct ClusterArgs {
    /// How to reach the API server [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, env = "GPUDRA_KUBECONFIG", value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, env = "GPUDRA_CONTEXT", value_name = "NAME")]
    pub context: Option<String>,
    /// The user to impersonate
    #[arg(long = "as", env = "GPUDRA_AS", value_name = "USER")]
    pub(crate) as_user: Option<String>,
    /// A group to impersonate; repeat the flag for several
    #[arg(long = "as-group", env = "GPUDRA_AS_GROUP", value_name = "GROUP", requires = "as_user")]
    pub(crate) as_groups: Vec<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Table,
    Json,
}

/// Checks a flag's value that names a Node.
pub fn node_name(text: &str) -> Result<String, String> {
    object_name(text, "nodes")
}

fn workload(text: &str) -> Result<Workload, String> {
    let workload: Workload = text.parse()?;
    object_name(&workload.name, if workload.is_pod() { "pods" } else { &workload.kind })?;
    Ok(workload)
}

fn namespace(text: &str) -> Result<String, String> {
    object_name(text, "namespaces")
}

fn object_name(text: &str, kind: &str) -> Result<String, String> {
    let valid = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-' || c == '.';
    if (1..=253).contains(&text.len()) && text.chars().all(valid) && !text.starts_with('.') {
        Ok(text.to_owned())
    } else {
        Err(format!("expected a name as `kubectl get {kind}` shows it: lower-case letters, digits, dashes and dots"))
    }
}

fn reason(text: &str) -> Result<String, &'static str> {
    let text = text.trim();
    (1..=200).contains(&text.chars().count()).then(|| text.into()).ok_or("expected from 1 to 200 characters")
}

/// Reads a flag's value that is a length of time.
pub fn period(text: &str) -> Result<Duration, &'static str> {
    // A timer's deadline must not overflow.
    let possible = Duration::from_millis(1)..=Duration::from_hours(u32::MAX.into());
    let period = humantime::parse_duration(text.strip_prefix('+').unwrap_or(text)).ok();
    period
        .filter(|period| possible.contains(period))
        .ok_or("expected a time of at least 1ms, such as 500ms, 30s or 1m30s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_has_one_unit_or_several() {
        let longest = u64::from(u32::MAX) * 3_600_000;
        for (text, millis) in
            [("500ms", 500), ("+030s", 30_000), ("5m", 300_000), ("1m30s", 90_000), ("4294967295h", longest)]
        {
            assert_eq!(period(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "10", "0s", "-1s", "1ns", "soon", "18446744073709551615s"] {
            assert!(period(text).is_err(), "{text}");
        }
    }
}

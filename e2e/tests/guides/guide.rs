//! A page of `docs/guides`, whose code blocks a test takes one by one.

use std::{collections::VecDeque, fs, os::unix::fs::symlink, path::PathBuf, thread};

use gpudra_e2e::{NODE, Release, code_blocks};
use gpudra_tests::{Output, binary, kubectl::kubectl, repository, run, tool, wait_until};

const PUBLISHED_CHART: &str = "oci://REGISTRY/charts/gpudra";
/// In sample output, this stands for any text.
const GAP: char = '…';

/// Each method takes the next block, which must hold the words given. No block may be left when this is dropped.
pub(crate) struct Guide {
    /// Each block's language and text.
    blocks: VecDeque<(String, String)>,
    /// The reader's working folder.
    folder: PathBuf,
    /// Who the reader is, if not the administrator.
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) release: Release,
}

impl Guide {
    pub(crate) fn open(page: &str, release: Release) -> Self {
        let blocks = code_blocks(&format!("docs/guides/{page}")).into();

        let folder = release.machine.root.with_file_name("reader");
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("variables"), "").unwrap();
        symlink(binary("kubectl-gpu").get_program(), folder.join("kubectl-gpu")).unwrap();
        Self { blocks, folder, kubeconfig: None, release }
    }

    /// Runs a block of commands once, and gives what they print.
    #[track_caller]
    pub(crate) fn run(&mut self, words: &str) -> String {
        let script = self.take("sh", words);
        self.shell(&script).ok()
    }

    /// Runs the commands of a sample session once, and compares what they print with the sample.
    #[track_caller]
    pub(crate) fn run_session(&mut self, words: &str) {
        for (command, sample) in session(&self.take("console", words)) {
            let printed = self.shell(command).ok();
            assert!(looks_like(&printed, sample), "{command} has printed\n{printed}and the guide shows\n{sample}");
        }
    }

    /// Repeats each command of a sample session, none of which changes anything, until it prints what the sample shows.
    #[track_caller]
    pub(crate) fn see(&mut self, words: &str) {
        for (command, sample) in session(&self.take("console", words)) {
            let is_as_shown = |output: &Output| output.code == Some(0) && looks_like(&output.stdout, sample);
            wait_until(&format!("{command} to print\n{sample}"), || self.shell(command), is_as_shown);
        }
    }

    /// Repeats a query until its result is what the block after it shows.
    #[track_caller]
    pub(crate) fn query(&mut self, prometheus: &str, words: &str) {
        let query = self.take("promql", words);
        let sample = self.take("text", "");
        let result = || {
            let output = run(tool("promtool").args(["query", "instant", prometheus, &query]), "");
            // promtool prints `SERIES => VALUE @[TIME]`.
            let series = output.stdout.lines().filter_map(|line| Some(line.split_once(" @[")?.0.replace(" =>", "")));
            let mut series: Vec<_> = series.collect();
            series.sort();
            series.join("\n") + &output.stderr
        };
        wait_until(&format!("{query} to give\n{sample}"), result, |result| looks_like(result, &sample));
    }

    /// Saves a manifest that the reader is said to have, and gives its text.
    #[track_caller]
    pub(crate) fn save(&mut self, words: &str, file: &str) -> String {
        let manifest = self.take("yaml", words);
        fs::write(self.folder.join(file), &manifest).unwrap();
        manifest
    }

    /// Leaves out commands that need real hardware or a vendor's software. `stand_in` brings about their effect.
    #[track_caller]
    pub(crate) fn simulate(&mut self, words: &str, stand_in: impl FnOnce(&Release)) {
        self.take("sh", words);
        stand_in(&self.release);
    }

    #[track_caller]
    fn take(&mut self, language: &str, words: &str) -> String {
        let Some((found, text)) = self.blocks.pop_front() else { panic!("the guide ends before {words:?}") };
        assert!(found == language && text.contains(words), "expected {language} with {words:?}, not {found}:\n{text}");
        text
    }

    /// As in one terminal: variables last from block to block, and errors are printed among the output.
    fn shell(&self, commands: &str) -> Output {
        let chart = format!(
            "{} --set image.repository=localhost/gpudra,image.tag=local,rescanPeriod=1s,hostRoot={}",
            repository().join("deploy/helm/gpudra").display(),
            self.release.machine.root.display()
        );
        let commands = commands.replace(PUBLISHED_CHART, &chart);
        let version = format!("--version {} ", env!("CARGO_PKG_VERSION"));
        assert!(!commands.contains("--version") || commands.contains(&version), "expected {version}in {commands}");

        let assigned = commands.lines().filter_map(|line| Some(line.split_once('=')?.0));
        let names = assigned.filter(|name| name.chars().all(|letter| letter.is_ascii_uppercase() || letter == '_'));
        let remember: Vec<_> = names.map(|name| format!("declare -p {name} >>variables")).collect();
        let script = format!(
            "exec 2>&1; set -euo pipefail; PATH=$PWD:$PATH; . ./variables\n{commands}\n{}",
            remember.join("\n")
        );
        // A guide's own waits are longer than a failing test should take, and a drain has no end.
        let mut shell = tool("timeout");
        shell.args(["2m", "bash", "-c", &script]).current_dir(&self.folder);
        run(shell.envs(self.kubeconfig.iter().map(|path| ("KUBECONFIG", path))), "")
    }
}

impl Drop for Guide {
    fn drop(&mut self) {
        // These would replace the pods that the release deletes.
        kubectl("delete deployments,replicasets,jobs --all --all-namespaces");
        if thread::panicking() {
            kubectl(&format!("uncordon {NODE}"));
            kubectl(&format!("annotate node {NODE} gpudra.dev/release-drivers-"));
        } else {
            assert!(self.blocks.is_empty(), "the test has left out {:#?}", self.blocks);
        }
    }
}

/// The commands of a sample session, each with its output. A command goes on after a line that ends in a backslash.
fn session(block: &str) -> Vec<(&str, &str)> {
    let entries = block.strip_prefix("$ ").expect("a session starts with a command").split("\n$ ");
    entries
        .map(|entry| {
            let mut line_ends = entry.match_indices('\n').map(|(index, _)| index);
            entry.split_at(line_ends.find(|&index| !entry[..index].ends_with('\\')).unwrap_or(entry.len()))
        })
        .collect()
}

/// The width of a column depends on names that are random, so white space does not count.
fn looks_like(printed: &str, sample: &str) -> bool {
    let [printed, sample] = [printed, sample].map(|text| text.split_whitespace().collect::<String>());
    let Some((start, after_start)) = sample.split_once(GAP) else { return printed == sample };
    let (middle, end) = after_start.rsplit_once(GAP).unwrap_or(("", after_start));
    let between = printed.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    between.and_then(|rest| middle.split(GAP).try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

#[test]
fn a_sample_matches_only_output_that_has_all_its_parts_in_order() {
    for (sample, is_a_match) in [
        ("a  b\nc", true),
        ("a…", true),
        ("…b…", true),
        ("a…b…c", true),
        ("a b", false),
        ("b…", false),
        ("…b", false),
        ("…c…b…", false),
        ("a b…b c", false),
    ] {
        assert_eq!(looks_like("a b c\n", sample), is_a_match, "{sample}");
    }
}

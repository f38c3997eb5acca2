//! The report, in Markdown, to attach to an issue.

use std::process::ExitCode;

use gpudra_model::plain_text;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Ok,
    /// It is worth knowing, and no fault.
    Note,
    Skipped,
    Failed,
}

#[derive(Default)]
pub(crate) struct Report {
    rows: Vec<(&'static str, Status, String)>,
    /// What programs have printed, by their command lines.
    outputs: Vec<(String, String)>,
}

impl Report {
    pub(crate) fn add(&mut self, check: &'static str, status: Status, detail: impl Into<String>) {
        self.rows.push((check, status, detail.into()));
    }

    pub(crate) fn attach(&mut self, command: impl Into<String>, output: impl Into<String>) {
        self.outputs.push((command.into(), output.into()));
    }

    pub(crate) fn print(&self) -> ExitCode {
        println!("# gpudra's hardware test\n");
        for (command, output) in &self.outputs {
            println!("`{command}`\n");
            for line in output.lines() {
                println!("    {}", plain_text(line));
            }
            println!();
        }
        println!("| Check | Result | Detail |\n| --- | --- | --- |");
        for (check, status, detail) in &self.rows {
            let status = match status {
                Status::Ok => "ok",
                Status::Note => "note",
                Status::Skipped => "SKIPPED",
                Status::Failed => "FAILED",
            };
            println!("| {check} | {status} | {} |", plain_text(detail).replace('|', "\\|"));
        }
        let count = |wanted| self.rows.iter().filter(|(_, status, _)| *status == wanted).count();
        println!(
            "\n{} passed, {} failed, {} skipped",
            count(Status::Ok),
            count(Status::Failed),
            count(Status::Skipped)
        );
        if count(Status::Failed) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}

/// A JSON string, or nothing.
pub(crate) fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

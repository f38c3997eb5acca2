//! A control daemon's output. In driver 535 nothing else tells a server that is ready from one that is starting.

use std::{
    io::{self, BufRead, BufReader, PipeReader, Write},
    sync::mpsc::{self, Receiver},
    thread,
};

/// Why the daemon's first server did not become ready.
#[derive(Debug, thiserror::Error)]
pub(super) enum ServerError {
    #[error("nvidia-cuda-mps-control ended, and last said: {last_line}")]
    DaemonEnded { last_line: String },
    #[error("nvidia-cuda-mps-server failed: {reason}")]
    Failed { reason: String },
    #[error("nvidia-cuda-mps-server ended with {status}, and gave no reason")]
    Ended { status: String },
}

type Verdict = Result<(), ServerError>;

pub(super) struct Log(Receiver<Verdict>);

impl Log {
    /// Copies the output to our own for as long as the daemon lives, since a full pipe would stop it.
    pub(super) fn follow(output: PipeReader) -> io::Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(1);
        thread::Builder::new().spawn(move || {
            let mut reader = Reader::default();
            // Only the first verdict is read, so a send may fail. The copying must also go on if our own output is closed.
            for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
                let line = String::from_utf8_lossy(&line);
                let _ = writeln!(io::stdout(), "{line}");
                if let Some(verdict) = reader.read(&line) {
                    let _ = sender.try_send(verdict);
                }
            }
            let _ = sender.try_send(Err(ServerError::DaemonEnded { last_line: reader.last }));
        })?;
        Ok(Self(receiver))
    }

    pub(super) fn verdict(&self) -> Option<Verdict> {
        self.0.try_recv().ok()
    }
}

#[derive(Default)]
struct Reader {
    /// The server's own reason for not starting.
    failure: Option<String>,
    last: String,
}

impl Reader {
    fn read(&mut self, line: &str) -> Option<Verdict> {
        // A line starts with the time, the speaker and its process id, in brackets.
        let text = line.split_once("] ").map_or(line, |(_, text)| text).trim();
        text.clone_into(&mut self.last);
        if let Some(reason) = text.strip_prefix("Failed to start") {
            self.failure = Some(reason.trim_start_matches([' ', ':']).to_owned());
        }
        if text.starts_with("NEW SERVER ") && text.ends_with(": Ready") {
            return Some(Ok(()));
        }
        let (_, status) = text.strip_prefix("Server ")?.split_once(" exited with ")?;
        Some(Err(match self.failure.take() {
            Some(reason) => ServerError::Failed { reason },
            None => ServerError::Ended { status: status.to_owned() },
        }))
    }
}

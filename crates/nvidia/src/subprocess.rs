use std::{
    io::{Read, Write},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Runs a program that talks to a GPU, and so may hang. Gives the little that it prints.
pub(crate) fn run(command: &mut Command, input: &str) -> Result<String, String> {
    run_within(TIME_LIMIT, command, input)
}

pub(crate) fn run_within(limit: Duration, command: &mut Command, input: &str) -> Result<String, String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let (mut output, writer) = std::io::pipe().map_err(|error| error.to_string())?;
    let errors = writer.try_clone().map_err(|error| error.to_string())?;
    let child = command.stdin(Stdio::piped()).stdout(writer).stderr(errors).spawn();
    // Closes our ends of the pipe.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut child = child.map_err(|error| format!("cannot run {name}: {error}"))?;
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));

    let Some(status) = wait_for(limit, || child.try_wait().ok()?) else {
        let _ = child.kill();
        let _ = thread::Builder::new().spawn(move || child.wait());
        return Err(format!("{name} gave no answer for {} s", limit.as_secs()));
    };
    let mut text = String::new();
    let _ = output.read_to_string(&mut text);
    if status.success() { Ok(text) } else { Err(format!("{} ({status})", text.trim())) }
}

pub(crate) fn wait_for<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match look() {
            None if start.elapsed() < limit => thread::sleep(Duration::from_millis(10)),
            seen => return seen,
        }
    }
}

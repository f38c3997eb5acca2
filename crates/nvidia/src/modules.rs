//! Loads the kernel modules that a host leaves until a program first needs them. A container cannot do that itself.

use std::{
    env,
    fmt::Display,
    fs, io,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use gpudra_host::{Host, replace_file, sysfs};
use gpudra_model::{Problem, Reason, cause_chain};

use crate::{
    installation::{Installation, PROGRAM_FOLDERS},
    nodes::{FRONTEND, UVM},
    subprocess::{self, RunError},
};

/// Below the host root, and gone after a reboot. It tells `doctor`, which loads nothing, why a module is not loaded.
const FAILURES: &str = "/run/gpudra/modules";
/// A host that has no nvidia-modeset seldom gets one.
const MODESET_RETRY: Duration = Duration::from_secs(600);

#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error("the host has neither nvidia-modprobe nor modprobe")]
    NoLoader,
    #[error("{}", .0.iter().map(|failure| cause_chain(failure)).collect::<Vec<_>>().join("; "))]
    EachLoaderFailed(Vec<LoaderError>),
}

#[derive(Debug, thiserror::Error)]
enum LoaderError {
    #[error("{loader} did not load it")]
    Failed { loader: String, source: RunError },
    #[error("{loader} did not load it: it reports success")]
    HadNoEffect { loader: String },
}

struct Module {
    name: &'static str,
    /// What makes nvidia-modprobe load it and make its nodes.
    flags: &'static [&'static str],
    is_loaded: fn(&Host) -> bool,
}

/// NVML works without it, and CUDA does not.
const UNIFIED_MEMORY: Module =
    Module { name: "nvidia-uvm", flags: &["-u", "-c", "0"], is_loaded: |host| host.char_majors().of(UVM).is_some() };
/// Only graphics need it.
const MODESET: Module = Module {
    name: "nvidia-modeset",
    flags: &["-m"],
    is_loaded: |host| host.local("/sys/module/nvidia_modeset").exists(),
};

/// Fails if nvidia-uvm is not loaded in the end. For a diagnosis, that is only a notice while it could be.
pub(crate) fn ensure_loaded(driver: &Installation) -> Result<(), Problem> {
    let host = &driver.tree.host;
    // A sandbox lists none of the driver's majors, and has its modules loaded for it.
    if host.char_majors().of(FRONTEND).is_none() {
        return Ok(());
    }
    if host.is_untouched() {
        return diagnose(driver);
    }
    UNIFIED_MEMORY.load(driver).map_err(without_uvm)?;

    let last_failure = fs::metadata(MODESET.failure_file(host)).and_then(|file| file.modified()).ok();
    let is_due = last_failure.and_then(|time| time.elapsed().ok()).is_none_or(|age| age > MODESET_RETRY);
    if is_due && let Err(why) = MODESET.load(driver) {
        if last_failure.is_none() {
            tracing::info!("containers get no /dev/nvidia-modeset, which only graphics need: {why}");
        }
        // The file's age says when to try again, so it is written even if its text is the same.
        if let Err(error) = fs::write(MODESET.failure_file(host), why.to_string()) {
            tracing::debug!("cannot note when nvidia-modeset was last tried: {error}");
        }
    }
    Ok(())
}

pub(crate) fn is_uvm_loaded(host: &Host) -> bool {
    (UNIFIED_MEMORY.is_loaded)(host)
}

fn diagnose(driver: &Installation) -> Result<(), Problem> {
    let host = &driver.tree.host;
    if is_uvm_loaded(host) {
        return Ok(());
    }
    if let Some(why) = sysfs::text(UNIFIED_MEMORY.failure_file(host)) {
        return Err(without_uvm(why));
    }
    let loaders = UNIFIED_MEMORY.loaders(driver);
    let loader = loaders.first().ok_or_else(|| without_uvm(LoadError::NoLoader))?;
    let cause = format!("the nvidia-uvm module is not loaded yet; `gpudra run` loads it with {}", loader.name());
    Err(Problem::new(Reason::DeviceNodeNotCreated, cause))
}

fn without_uvm(why: impl Display) -> Problem {
    Problem::new(Reason::DeviceNodeMissing, format!("the nvidia-uvm module cannot be loaded: {why}"))
}

impl Module {
    fn failure_file(&self, host: &Host) -> PathBuf {
        host.local(FAILURES).join(self.name)
    }

    fn load(&self, driver: &Installation) -> Result<(), LoadError> {
        let failure_file = self.failure_file(&driver.tree.host);
        let outcome = self.try_each_loader(driver);
        let noted = match &outcome {
            Ok(()) => fs::remove_file(&failure_file),
            Err(why) => replace_file(&failure_file, why.to_string().as_bytes(), 0o644),
        };
        if let Err(error) = noted
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::debug!("cannot update {}, which `doctor` reads: {error}", failure_file.display());
        }
        outcome
    }

    fn try_each_loader(&self, driver: &Installation) -> Result<(), LoadError> {
        let host = &driver.tree.host;
        if (self.is_loaded)(host) {
            return Ok(());
        }
        let mut failures = Vec::new();
        for loader in self.loaders(driver) {
            let outcome = loader.run();
            // The exit status does not decide, because nvidia-modprobe also fails when it only could not make a node.
            if (self.is_loaded)(host) {
                tracing::info!("loaded the {} module with {}", self.name, loader.name());
                return Ok(());
            }
            failures.push(match outcome {
                Ok(()) => LoaderError::HadNoEffect { loader: loader.name() },
                Err(source) => LoaderError::Failed { loader: loader.name(), source },
            });
        }
        Err(if failures.is_empty() { LoadError::NoLoader } else { LoadError::EachLoaderFailed(failures) })
    }

    /// A driver container has the modules in its own tree, so its programs come before the host's.
    fn loaders(&self, driver: &Installation) -> Vec<Loader> {
        let tree = &driver.tree;
        let mut systems = vec![&tree.inner, &tree.host];
        systems.dedup();
        let is_a_system = modprobe_in(&tree.inner, &tree.host).is_some();

        let mut loaders = Vec::new();
        if let Some(program) = driver.program("nvidia-modprobe") {
            let (root, program) = match program.strip_prefix(&tree.top) {
                Ok(within) if is_a_system => (&tree.inner, Path::new("/").join(within)),
                _ => (&tree.host, program),
            };
            loaders.push(Loader { root: root.clone(), program, arguments: self.flags.to_vec(), needs_chroot: false });
        }
        for root in systems {
            if let Some(program) = modprobe_in(root, &tree.host) {
                loaders.push(Loader { root: root.clone(), program, arguments: vec![self.name], needs_chroot: true });
            }
        }
        loaders
    }
}

/// Links are left in the path, because kmod is one program that tells by its name what to do.
fn modprobe_in(system: &Host, host: &Host) -> Option<PathBuf> {
    let kernels_own = sysfs::text(host.local("/proc/sys/kernel/modprobe")).map(PathBuf::from);
    let on_path = PROGRAM_FOLDERS.iter().map(|folder| Path::new(folder).join("modprobe"));
    kernels_own.into_iter().chain(on_path).find(|path| system.resolve(path).is_some())
}

/// One way to load a module.
struct Loader {
    root: Host,
    /// Within `root`.
    program: PathBuf,
    arguments: Vec<&'static str>,
    /// Whether it is of no use unless `root` is its `/`. modprobe reads its modules and settings from there.
    needs_chroot: bool,
}

impl Loader {
    fn name(&self) -> String {
        format!("`{} {}`", self.root.on_node(&self.program).display(), self.arguments.join(" "))
    }

    fn run(&self) -> Result<(), RunError> {
        let mut command = self.command(&self.program);
        enter(&mut command, self.root.local("/"));
        match subprocess::run(&mut command, "") {
            // The tree may have no C library to run it, and only root may enter it. nvidia-modprobe is setuid root and
            // asks the kernel for its modprobe, so it can also work from outside.
            Err(RunError::Start { .. }) if !self.needs_chroot => {
                subprocess::run(&mut self.command(&self.root.local(&self.program)), "").map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // Debian's rules for these modules are shell commands that call modprobe again by its name.
        command.args(&self.arguments).env_clear().env("PATH", env::join_paths(PROGRAM_FOLDERS).unwrap_or_default());
        command
    }
}

/// Makes `root` the command's `/`. The standard library has no stable way to do so.
#[allow(unsafe_code)]
fn enter(command: &mut Command, root: PathBuf) {
    if root == Path::new("/") {
        return;
    }
    command.current_dir(root);
    // SAFETY: The closure runs between fork and exec, where it may not allocate or lock. It makes one system call, with
    // a constant for its argument, after the standard library has changed to the folder.
    unsafe { command.pre_exec(|| Ok(rustix::process::chroot(c".")?)) };
}

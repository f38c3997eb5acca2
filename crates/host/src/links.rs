//! Follows links as if a folder were `/`.

use std::{
    fs,
    io::{self, ErrorKind},
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat2};

/// Where `path` leads, relative to `root`, if something is there.
pub(crate) fn resolve(root: &Path, path: &Path) -> Option<PathBuf> {
    match resolve_in_kernel(root, path) {
        Ok(resolved) => Some(resolved),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        // Kernels before 5.6 and some sandboxes lack `openat2`, and it gives up when it races with any rename.
        Err(_) => resolve_by_text(root, path),
    }
}

fn resolve_in_kernel(root: &Path, path: &Path) -> io::Result<PathBuf> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = open(root, flags, Mode::empty())?;
    let target = openat2(&root, Path::new("/").join(path), flags, Mode::empty(), ResolveFlags::IN_ROOT)?;
    let target_path = path_of(&target)?;
    let within = target_path.strip_prefix(path_of(&root)?).map_err(io::Error::other)?;
    Ok(within.to_owned())
}

fn path_of(file: &OwnedFd) -> io::Result<PathBuf> {
    // The error changes its kind, because a missing `/proc` does not mean that the file is missing.
    fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).map_err(io::Error::other)
}

fn resolve_by_text(root: &Path, path: &Path) -> Option<PathBuf> {
    let within = safe_path::scoped_resolve(root, path).ok()?;
    root.join(&within).exists().then_some(within)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn links_never_lead_out_of_the_root_with_or_without_the_kernels_help() {
        let dir = tempfile::tempdir().unwrap();
        let root = dir.path();
        fs::create_dir_all(root.join("usr/lib")).unwrap();
        fs::write(root.join("usr/lib/real"), "").unwrap();
        for (link, target) in
            [("lib", "/usr/lib"), ("usr/lib/up", "../../../../lib/./real"), ("out", "/etc/passwd"), ("loop", "loop")]
        {
            symlink(target, root.join(link)).unwrap();
        }
        for (path, expected) in [
            ("/lib/up", Some("usr/lib/real")),
            ("lib", Some("usr/lib")),
            ("/lib/../..", Some("")),
            ("", Some("")),
            ("/out", None),
            ("/loop", None),
        ] {
            let expected = expected.map(PathBuf::from);
            assert_eq!(resolve(root, path.as_ref()), expected, "{path}");
            assert_eq!(resolve_by_text(root, path.as_ref()), expected, "{path} by text");
        }
    }
}

//! The durable list of prepared claims: a log that takes one append and one sync for each change.

pub(crate) mod format;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use gpudra_model::{Entry, PciAddress, Problem, Reason};

use self::format::{Contents, Parsed, Record};
use crate::{
    claim::{Claim, ClaimRef, ClaimUid, Grant},
    disk::{Disk, Stamp},
};

pub(crate) const FILE_NAME: &str = "checkpoint";
const DAMAGED_PREFIX: &str = "checkpoint.damaged-";
/// The log is compacted when it has this many lines more than twice its claims, which keeps the cost per change flat.
const SLACK: usize = if cfg!(test) { 4 } else { 1024 };

pub(crate) struct Checkpoint {
    disk: Arc<dyn Disk>,
    dir: PathBuf,
    file: PathBuf,
    contents: Contents,
    /// The file as we last left it. Any other means that another instance, or somebody else, has written.
    seen: Option<Option<Stamp>>,
    /// The file is missing, or not known to equal `contents`, so it must be written whole.
    stale: bool,
    /// The bytes of a damaged file, until they have been kept aside.
    evidence: Option<Vec<u8>>,
}

/// Keeps other instances out of the checkpoint and the CDI specs.
pub(crate) struct Lock {
    _file: Option<File>,
    /// Whether the claims were read afresh.
    pub(crate) reloaded: bool,
}

impl Checkpoint {
    pub(crate) fn new(disk: Arc<dyn Disk>, dir: PathBuf) -> Self {
        let file = dir.join(FILE_NAME);
        Self { disk, dir, file, contents: Contents::default(), seen: None, stale: true, evidence: None }
    }

    /// Takes the lock and catches up with the file. Every other method needs this first.
    pub(crate) fn lock(&mut self) -> Result<Lock, Problem> {
        let file = self.disk.lock(&self.dir).map_err(|error| self.unusable("lock", &error))?;
        let stamp = self.disk.stamp(&self.file).map_err(|error| self.unusable("read", &error))?;
        let reloaded = self.seen != Some(stamp);
        if reloaded {
            self.load()?;
            self.seen = Some(stamp);
        }
        Ok(Lock { _file: file, reloaded })
    }

    fn load(&mut self) -> Result<(), Problem> {
        let Some(bytes) = self.disk.read(&self.file).map_err(|error| self.unusable("read", &error))? else {
            // If the file was deleted under us, what we remember is the best that there is.
            self.stale = true;
            return Ok(());
        };
        match format::parse(&bytes) {
            Parsed::Sound(contents) => {
                self.contents = contents;
                // Its writer may have died before its sync, and a repeated prepare is acknowledged without a write.
                self.stale = self.sync_file_and_name().is_err();
            }
            Parsed::Damaged(contents, line) => {
                tracing::warn!("{} is damaged from line {line}; keeping it aside", self.file.display());
                self.contents = contents;
                self.stale = true;
                self.evidence = Some(bytes);
            }
            Parsed::Newer(version) => {
                let cause =
                    format!("{} has format {version}, and this gpudra reads {}", self.file.display(), format::VERSION);
                return Err(Problem::new(Reason::CheckpointTooNew, cause));
            }
        }
        Ok(())
    }

    pub(crate) fn get(&self, uid: &ClaimUid) -> Option<&Claim> {
        self.contents.claims.get(uid).map(|stored| &stored.claim)
    }

    pub(crate) fn claims(&self) -> impl Iterator<Item = &Claim> {
        self.contents.claims.values().map(|stored| &stored.claim)
    }

    /// The claims that hold a part of `gpu`, other than by admin access.
    pub(crate) fn holders(&self, gpu: PciAddress) -> impl Iterator<Item = &Claim> {
        self.contents.holders.get(&gpu).into_iter().flatten().filter_map(|uid| self.get(uid))
    }

    pub(crate) fn held_gpus(&self) -> BTreeSet<PciAddress> {
        self.contents.holders.keys().copied().collect()
    }

    /// The grants that hold a part of `gpu`, each with its claim.
    pub(crate) fn holdings(&self, gpu: PciAddress) -> impl Iterator<Item = (&ClaimRef, &Grant)> {
        self.holders(gpu).flat_map(move |claim| claim.holdings_on(gpu).map(|grant| (&claim.id, grant)))
    }

    pub(crate) fn is_held(&self, gpu: PciAddress) -> bool {
        self.contents.holders.contains_key(&gpu)
    }

    pub(crate) fn gpus(&self) -> &BTreeMap<PciAddress, Entry> {
        &self.contents.gpus
    }

    /// Takes in a claim that the file has lost. It counts at once, even if the disk is full.
    pub(crate) fn recover(&mut self, claim: Claim) {
        self.evidence.get_or_insert_with(|| self.disk.read(&self.file).ok().flatten().unwrap_or_default());
        let record = Record::Prepared(claim);
        let line = record.line();
        self.contents.apply(record, line);
        self.stale = true;
    }

    /// Makes sure that everything known is durable.
    pub(crate) fn flush(&mut self) -> Result<(), Problem> {
        if self.stale { self.writing(Self::rewrite) } else { Ok(()) }
    }

    /// One for each damaged file that is still kept aside.
    pub(crate) fn damage_reports(&self) -> Vec<Problem> {
        let is_copy =
            |path: &PathBuf| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(DAMAGED_PREFIX));
        let report = |copy: PathBuf| {
            let cause = format!("the checkpoint was damaged and has been rebuilt; a copy is at {}", copy.display());
            Problem::new(Reason::CheckpointDamaged, cause)
        };
        self.disk.list(&self.dir).unwrap_or_default().into_iter().filter(is_copy).map(report).collect()
    }

    /// Durable on return.
    pub(crate) fn append(&mut self, records: Vec<Record>) -> Result<(), Problem> {
        let lines: Vec<_> = records.iter().map(Record::line).collect();
        self.writing(|this| {
            if this.stale || this.contents.lines > 2 * this.contents.live_lines() + SLACK {
                this.rewrite()?;
            }
            // After a failure the file may end in part of these lines, or in all of them.
            this.stale = true;
            this.disk.append(&this.file, &lines.concat())?;
            this.disk.sync(&this.file)
        })?;
        self.stale = false;
        for (record, line) in records.into_iter().zip(lines) {
            self.contents.apply(record, line);
        }
        Ok(())
    }

    fn rewrite(&mut self) -> io::Result<()> {
        self.stale = true;
        if let Some(bytes) = &self.evidence {
            let copy = self.dir.join(format!("{DAMAGED_PREFIX}{:08x}", crc32fast::hash(bytes)));
            self.disk.write(&copy, bytes)?;
            self.disk.sync(&copy)?;
            self.evidence = None;
        }
        let next = self.file.with_extension("next");
        self.disk.write(&next, &self.contents.compacted())?;
        self.disk.sync(&next)?;
        self.disk.rename(&next, &self.file)?;
        self.sync_file_and_name()?;
        self.contents.lines = self.contents.live_lines();
        self.stale = false;
        Ok(())
    }

    fn sync_file_and_name(&self) -> io::Result<()> {
        // The folder may itself be new.
        self.file.ancestors().take(3).filter(|path| *path != Path::new("")).try_for_each(|path| self.disk.sync(path))
    }

    /// Notes how `write` leaves the file, so that our own failure is not later mistaken for another's change.
    fn writing(&mut self, write: impl FnOnce(&mut Self) -> io::Result<()>) -> Result<(), Problem> {
        let written = write(self);
        self.seen = self.disk.stamp(&self.file).ok();
        written.map_err(|error| self.unusable("write", &error))
    }

    fn unusable(&self, verb: &str, error: &io::Error) -> Problem {
        Problem::new(Reason::CheckpointUnusable, format!("cannot {verb} {}: {error}", self.file.display()))
    }
}

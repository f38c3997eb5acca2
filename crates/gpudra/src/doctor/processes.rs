//! What the node's running programs were started with.

use gpudra_host::{Host, sysfs};

pub(super) struct CommandLine(String);

impl CommandLine {
    /// `None` if no process of this name is to be seen.
    pub(super) fn of(host: &Host, program: &str) -> Option<Self> {
        let processes = sysfs::numbered(host.node().local("/proc"), "");
        let mut lines = processes.iter().filter_map(|(_, process)| sysfs::text(process.join("cmdline")).map(Self));
        lines.find(|line| line.words().next().and_then(|path| path.rsplit('/').next()) == Some(program))
    }

    pub(super) fn flag(&self, name: &str) -> Option<String> {
        self.words().skip_while(|word| *word != name).nth(1).map(str::to_owned)
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        self.0.split(['\0', '='])
    }
}

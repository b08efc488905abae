//! The speed of the connections along each mesh axis, by which plans are priced.

use std::{collections::BTreeMap, fs, io::Write, path::Path, time::Duration};

use serde::{Deserialize, Serialize};
use shardstep_sharding::{Costs, Link, Mesh};

use crate::{
    cost::machine::{Machine, cost},
    error::{Error, Result},
};

const VERSION: u64 = 1;
const MOST_LATENCY: f64 = 100.0;
pub(super) const BANDWIDTHS: std::ops::RangeInclusive<f64> = 1e3..=1e15;

/// How fast the ranks along each mesh axis are connected. [`Launch::links`](crate::Launch::links) takes it.
///
/// An axis that it does not name has the links of the job's [GPU](crate::Launch::gpu), within a host or across hosts.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Links {
    axes: BTreeMap<String, Speed>,
    bytes_only: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Speed {
    latency_seconds: f64,
    bytes_per_second: f64,
}

/// The stored form.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    shardstep_links: u64,
    axes: BTreeMap<String, Speed>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    bytes_only: bool,
}

impl Links {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Prices that count only the bytes sent, and neither latency nor arithmetic.
    pub fn bytes_only() -> Self {
        Links { bytes_only: true, ..Links::new() }
    }

    /// Gives the named axis the time of an empty collective, and the rate at which a rank sends.
    #[must_use]
    pub fn axis(mut self, name: &str, latency: Duration, bytes_per_second: f64) -> Self {
        self.axes.insert(name.into(), Speed { latency_seconds: latency.as_secs_f64(), bytes_per_second });
        self
    }

    /// Reads what [`Links::save`] wrote.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = fs::read_to_string(path).map_err(Error::new).and_then(|text| Links::parse(&text));
        read.map_err(|cause| Error::new(format!("cannot read links from {}: {cause}", path.display())))
    }

    /// Writes a JSON file, which appears whole or not at all and replaces any that was there.
    pub fn save(&self, path: impl AsRef<Path>) -> Result {
        let path = path.as_ref();
        self.check()?;
        let write = || -> std::io::Result<()> {
            let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
            let mode = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            let mut file =
                tempfile::Builder::new().permissions(mode).tempfile_in(folder.unwrap_or(Path::new(".")))?;
            writeln!(file, "{}", self.to_json())?;
            Ok(file.persist(path).map(drop)?)
        };
        write().map_err(|cause| Error::new(format!("cannot save links to {}: {cause}", path.display())))
    }

    /// The text that [`Links::save`] writes.
    pub fn to_json(&self) -> String {
        let file = File { shardstep_links: VERSION, axes: self.axes.clone(), bytes_only: self.bytes_only };
        serde_json::to_string(&file).unwrap_or_default()
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let loose: serde_json::Value = serde_json::from_str(text).map_err(Error::new)?;
        if let Some(version) = loose.get("shardstep_links").filter(|&version| *version != VERSION) {
            return Err(Error::new(format!("its format is version {version}, but only {VERSION} is known")));
        }
        let File { axes, bytes_only, .. } = serde_json::from_str(text).map_err(Error::new)?;
        let links = Links { axes, bytes_only };
        links.check().map(|()| links)
    }

    fn check(&self) -> Result {
        let is_sane = |speed: &Speed| {
            (0.0..=MOST_LATENCY).contains(&speed.latency_seconds)
                && BANDWIDTHS.contains(&speed.bytes_per_second)
        };
        match self.axes.iter().find(|(_, speed)| !is_sane(speed)) {
            Some((name, _)) => Err(Error::new(format!(
                "the link `{name}` needs a latency of 0 to {MOST_LATENCY} s, and {:e} to {:e} bytes a second",
                BANDWIDTHS.start(),
                BANDWIDTHS.end()
            ))),
            None => Ok(()),
        }
    }

    /// The prices on `mesh`, where an axis that is not named here has its `usual` link.
    pub(super) fn costs(
        &self,
        mesh: &Mesh,
        machine: &Machine,
        usual: impl Fn(usize) -> Link,
    ) -> Result<Costs> {
        self.check()?;
        if !self.axes.is_empty() && !mesh.names().iter().any(|name| self.axes.contains_key(name)) {
            let names = crate::pattern::sample(self.axes.keys());
            return Err(Error::new(format!(
                "the links are for {names}, and the mesh `{mesh}` has no such axis"
            )));
        }
        if self.bytes_only {
            return Ok(Costs::bytes_only(mesh));
        }
        let link = |(axis, name): (usize, &String)| match self.axes.get(name) {
            Some(speed) => Link {
                latency: cost(speed.latency_seconds),
                byte: cost(1.0 / speed.bytes_per_second),
                fabric: None,
            },
            None => usual(axis),
        };
        Ok(machine.costs(mesh.names().iter().enumerate().map(link).collect()))
    }
}

//! What a rank holds while it runs a plan.

use serde::Serialize;

/// A rank's bytes, with every unbacked size at its bound.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct MemoryReport {
    pub arguments: usize,
    pub results: usize,
    pub scratch: usize,
    /// What other steps on the same arguments need beyond this one.
    pub other_steps: usize,
    /// What CUDA and its libraries take.
    pub runtime: usize,
    pub total: usize,
    /// Pinned host memory, which is no part of the total.
    pub host: usize,
    pub limit: Option<usize>,
}

impl MemoryReport {
    /// The name and the bytes of each part of the total. The last two are left out if they are empty.
    pub(super) fn parts(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let further = [("other steps' scratch", self.other_steps), ("CUDA and its libraries", self.runtime)];
        let own = [("arguments", self.arguments), ("results", self.results), ("scratch", self.scratch)];
        own.into_iter().chain(further.into_iter().filter(|part| part.1 > 0))
    }

    pub(super) fn text(&self) -> String {
        let text = |bytes: usize| bytes_text(bytes as u128);
        let parts = Vec::from_iter(self.parts().map(|(name, bytes)| format!("{} of {name}", text(bytes))));
        let host =
            if self.host > 0 { format!("; and {} on the host", text(self.host)) } else { String::new() };
        format!("{} a rank: {}{host}", text(self.total), parts.join(", "))
    }
}

/// A size such as `1.5 MiB`.
pub(crate) fn bytes_text(bytes: u128) -> String {
    match (bytes.max(1).ilog2() / 10).min(5) {
        0 => format!("{bytes} B"),
        power => {
            let unit = ["KiB", "MiB", "GiB", "TiB", "PiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / (1u64 << (10 * power)) as f64)
        }
    }
}

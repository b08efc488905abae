//! What a rank holds while it runs a plan.

use serde::Serialize;

/// A rank's bytes, with every unbacked size at its bound.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct MemoryReport {
    pub arguments: usize,
    pub results: usize,
    pub scratch: usize,
    pub total: usize,
    /// Pinned host memory, which is no part of the total.
    pub host: usize,
    pub limit: Option<usize>,
}

impl MemoryReport {
    pub(super) fn text(&self) -> String {
        let [total, arguments, results, scratch, host] =
            [self.total, self.arguments, self.results, self.scratch, self.host]
                .map(|bytes| bytes_text(bytes as u128));
        let host = if self.host > 0 { format!("; and {host} on the host") } else { String::new() };
        format!("{total} a rank: {arguments} of arguments, {results} of results, {scratch} of scratch{host}")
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

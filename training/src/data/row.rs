//! A row's token ids, and the two flags that are stored with each.

/// Token ids, of which each but the first is predicted from those before it, unless a flag says otherwise.
pub type Row = Vec<u32>;

/// The token is not predicted, as it is a part of a prompt.
pub(super) const PROMPT: u32 = 1 << 31;
/// The token begins a further document in its row.
pub(super) const BEGINS: u32 = 1 << 30;

pub(crate) fn id_of(token: u32) -> u32 {
    token & !(PROMPT | BEGINS)
}

/// For any token but a row's first.
pub(crate) fn is_target(token: u32) -> bool {
    token == id_of(token)
}

/// The documents of a row.
pub(crate) fn sequences(row: &[u32]) -> impl Iterator<Item = &[u32]> {
    row.chunk_by(|_, next| next & BEGINS == 0)
}

/// How many tokens of `rows` are predicted.
pub fn count_targets(rows: &[Row]) -> usize {
    rows.iter().flat_map(|row| row.iter().skip(1)).filter(|&&token| is_target(token)).count()
}

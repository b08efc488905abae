//! Patterns over dotted paths, of a tree or of scopes.

use crate::error::{Error, Result};

/// The positions of the `paths` that match `pattern`. Matching none is a mistake.
pub(crate) fn select(pattern: &str, paths: &[String]) -> Result<Vec<usize>> {
    let selected: Vec<_> = (0..paths.len()).filter(|&i| matches(pattern, &paths[i])).collect();
    if selected.is_empty() {
        return Err(Error::new(format!(
            "`{pattern}` matches nothing; the paths are {}",
            sample(paths.iter())
        )));
    }
    Ok(selected)
}

/// Whether all of `path` matches `pattern`, in which `*` stands for any text, dots included.
pub(crate) fn matches(pattern: &str, path: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == path };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = path.strip_prefix(head).and_then(|path| path.strip_suffix(tail));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |left, part| Some(left.split_once(part)?.1)))
        .is_some()
}

/// The first few of `names`, to show in an error what could have been meant.
pub(crate) fn sample<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    const SHOWN: usize = 8;
    let more = names.len().saturating_sub(SHOWN);
    let shown = names.take(SHOWN).map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    match more {
        0 if shown.is_empty() => "none".into(),
        0 => shown,
        _ => format!("{shown} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::matches;

    #[test]
    fn a_star_matches_any_text() {
        for pattern in ["*", "layers.10.up", "layers.*.up", "*.up", "*10*", "l*s.*0.*", "layers.10.up**"] {
            assert!(matches(pattern, "layers.10.up"), "{pattern}");
        }
        for pattern in ["", "up", "layers", "*.u", "layers.10*0.up", "*up*10*"] {
            assert!(!matches(pattern, "layers.10.up"), "{pattern}");
        }
    }
}

//! The arrays of a tree by their paths, and the checks that precede a save or a load.

use crate::{
    error::{Error, Result},
    runtime::{
        arrays::array::Array,
        pools::{
            lockstep::{Stance, digest},
            pool::Pool,
        },
    },
};

/// An array with its path.
pub(super) type Named<'a> = (String, &'a Array);

/// Checks that all ranks are at `action` with like arrays, and that those hold data.
pub(super) fn agree_on_arrays(pool: &Pool, action: &str, arrays: &[Named]) -> Result {
    let contents: Vec<_> = arrays.iter().map(|(name, array)| format!("`{name}`: {array:?}")).collect();
    let claims: Vec<_> = (0..arrays.len()).filter_map(|at| Some((at, arrays[at].1.claim.get()?))).collect();
    let (details, name) = (|| contents.clone(), |at: usize| format!("`{}`", arrays[at].0));
    pool.ranks.agree_on(
        action,
        &Stance { claims: &claims, name: &name, ..Stance::new(digest(&contents), &details) },
    )?;
    arrays.iter().try_for_each(|(_, array)| array.block().map(drop))
}

/// Fails unless each shard is a box of its array's values.
pub(super) fn require_values(arrays: &[Named]) -> Result {
    match arrays.iter().find(|(_, array)| array.form.layout.partial().is_some()) {
        Some((name, _)) => {
            Err(Error::new(format!("`{name}` has a reduction pending: complete it in a step first")))
        }
        None => Ok(()),
    }
}

//! A rank's pool: its executor, its memory and its agreement with the other ranks.

pub(crate) mod debug;
pub(crate) mod device;
pub(crate) mod ledger;
pub(crate) mod lockstep;
pub(crate) mod pool;
pub(crate) mod random;

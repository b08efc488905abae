//! The parts of a trace that the user has named.

use std::ops::Range;

use super::Graph;
use crate::{
    error::{Error, Result},
    pattern,
};

impl Graph {
    /// The calls in each outermost scope that matches any of `patterns`, in order. Each pattern must match.
    pub fn regions(&self, patterns: &[String]) -> Result<Vec<Range<usize>>> {
        let mut found = Vec::new();
        for wanted in patterns {
            let before = found.len();
            let matching = self.scopes.iter().filter(|scope| pattern::matches(wanted, &scope.name));
            found.extend(matching.map(|scope| scope.calls.clone()));
            if found.len() == before {
                let mut names: Vec<_> = self.scopes.iter().map(|scope| scope.name.to_string()).collect();
                names.sort();
                names.dedup();
                let names = pattern::sample(names.iter());
                return Err(Error::new(format!("`{wanted}` matches no scope; the step has {names}")));
            }
        }
        found.sort_by_key(|calls| (calls.start, usize::MAX - calls.end));
        found.dedup_by(|inner, outer| inner.end <= outer.end);
        Ok(found)
    }
}

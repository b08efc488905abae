//! A step's compiled variants, and what the ranks do together in each call.

use std::{panic::Location, rc::Rc};

use super::{
    Array, Plan,
    argument::Argument,
    lockstep::digest,
    pool::Pool,
    signature::{Arguments, Declared, Signature},
    trace::{self, Outcome},
    tree::{Inputs, Walker},
    variant::Variant,
};
use crate::{Error, Result, compile::explain, graph::Traced};

/// Walks a call's arguments, given the parameters' names.
type Walk<'w, 'a> = &'w dyn Fn(&[String], &mut Walker<Argument<'a>>);
/// Runs the function on traced inputs.
type Function<'w, T> = &'w dyn Fn(Inputs) -> Result<Outcome<T>>;

/// How a call hands over its results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Delivery {
    Copy,
    /// Left in the variant's own blocks, where their shapes allow.
    Lend,
}

/// The programs of a step that returns a tree `T`, each with the tree that its trace returned.
pub(super) struct Variants<T> {
    pool: Rc<Pool>,
    number: u64,
    /// Names the step in errors. Ranks that call different steps differ in it.
    label: String,
    parameters: usize,
    declared: Declared,
    compiled: Vec<(Variant, T)>,
    calls: u64,
}

impl<T> Variants<T> {
    pub fn new(pool: Rc<Pool>, parameters: usize, line: &Location) -> Self {
        let number = pool.next_step();
        let names = (0..parameters).map(|position| position.to_string()).collect();
        let declared = Declared { names, ..Declared::default() };
        let label = format!("step {number} ({line})");
        Variants { pool, number, label, parameters, declared, compiled: Vec::new(), calls: 0 }
    }

    /// Lends the declarations for a change, which the programs so far know nothing of.
    pub fn declare(&mut self) -> &mut Declared {
        self.compiled.clear();
        &mut self.declared
    }

    pub fn call(
        &mut self,
        walk: Walk,
        function: Function<T>,
        delivery: Delivery,
    ) -> Result<(&T, Vec<Array>)> {
        let _span = tracing::debug_span!("call", rank = self.pool.rank(), step = self.number).entered();
        self.calls += 1;
        let arguments = self.arguments(walk, Walker::new())?;
        arguments
            .tensors
            .iter()
            .try_for_each(|(_, value)| value.check(&self.pool))
            .map_err(|e| self.blame(e))?;
        let index = match self.compiled.iter().rposition(|(variant, _)| variant.signature.accepts(&arguments))
        {
            Some(index) => index,
            None => self.compile(walk, function)?,
        };
        let sizes = self.compiled[index].0.sizes(&arguments).map_err(|error| self.blame(error))?;
        let (pool, (variant, tree)) = (&self.pool, &mut self.compiled[index]);
        // No other call of any step has this seed, and it does not depend on the mesh.
        variant.bind(pool, &arguments, self.number << 40 | self.calls)?;

        let details = || {
            let call = format!("call number {}", self.calls);
            let sizes = variant.signature.describe_sizes(&sizes);
            let data = variant.signature.describe_host_data(&arguments);
            [variant.describe(&pool.mesh), sizes, vec![call], data].concat()
        };
        let digest = digest(&(variant.digest, &sizes, self.calls, arguments.host_digest()));
        let anyone_stale = pool.agree_and_vote(&self.label, digest, variant.is_stale(&sizes), &details)?;
        variant.launch(pool, &arguments, &sizes, anyone_stale)?;
        Ok((tree, variant.results(pool, &sizes, delivery)?))
    }

    pub fn plan(&self, walk: Walk, function: Function<T>) -> Result<Plan> {
        let _span = tracing::info_span!("plan", rank = self.pool.rank(), step = self.number).entered();
        let mut signature = self.signature(walk)?;
        signature.assume_bounds();
        let (traced, _) = self.trace(&signature, function)?;
        let (report, solution) =
            explain(&trace::request(&self.pool, &signature, &traced.graph, &self.declared.options))?;
        Ok(Plan { report, solution: solution.into() })
    }

    fn arguments<'a>(&self, walk: Walk<'_, 'a>, mut walker: Walker<Argument<'a>>) -> Result<Arguments<'a>> {
        let (names, parameters) = (&self.declared.names, self.parameters);
        if names.len() != parameters || (1..names.len()).any(|i| names[..i].contains(&names[i])) {
            return Err(
                self.blame(Error::new(format!("it needs {parameters} different names, not {names:?}")))
            );
        }
        walk(names, &mut walker);
        Ok(walker.into())
    }

    fn signature(&self, walk: Walk) -> Result<Signature> {
        let arguments = self.arguments(walk, Walker::with_paths())?;
        let signature = Signature::new(&arguments, &self.declared).map_err(|error| self.blame(error))?;
        signature.sizes(&arguments).map_err(|error| self.blame(error))?;
        Ok(signature)
    }

    fn trace(&self, signature: &Signature, function: Function<T>) -> Result<(Traced, T)> {
        let _span = tracing::info_span!("trace", rank = self.pool.rank(), step = self.number).entered();
        trace::trace(&self.pool, signature, function)
    }

    /// Adds a variant, and gives its position. Ranks that have agreed on every call have the same variants,
    /// so all of them come here, or else the agreement fails.
    fn compile(&mut self, walk: Walk, function: Function<T>) -> Result<usize> {
        let signature = self.signature(walk)?;
        signature.require_bounds().map_err(|error| self.blame(error))?;
        let (traced, tree) = self.trace(&signature, function)?;
        let variant = Variant::compile(&self.pool, &self.label, signature, traced, &self.declared.options)?;
        self.compiled.push((variant, tree));
        Ok(self.compiled.len() - 1)
    }

    fn blame(&self, error: Error) -> Error {
        Error::new(format!("{}: {error}", self.label))
    }
}

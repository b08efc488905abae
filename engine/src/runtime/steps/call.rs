//! A step's compiled variants, and what the ranks do together in each call.

use std::{panic::Location, rc::Rc};

use super::{
    plan::Plan,
    signature::{Arguments, Declared, Signature},
    trace::{self, Outcome},
    variant::{Delivery, Planned, StepVariant},
};
use crate::{
    backend::executor::Block,
    error::{Error, Result},
    explain::Report,
    passes::{budget, explain, shard::plan::ShardingPlan},
    runtime::{
        arrays::array::Array,
        pools::{
            lockstep::{Stance, difference, digest},
            pool::Pool,
        },
        trees::{
            argument::{Argument, TensorArgument},
            tree::Inputs,
            walker::Walker,
        },
    },
    trace::function::Traced,
};

/// How many variants a step keeps, unless the user says.
const MOST_VARIANTS: usize = 16;
/// A step warns when it compiles this many.
const MANY_COMPILES: usize = 8;

/// The range of a size is cut in two at most so many times over.
const MOST_DIVISIONS: usize = 2;

/// Walks a call's arguments, given the parameters' names.
type Walk<'w, 'a> = &'w dyn Fn(&[String], &mut Walker<Argument<'a>>);
/// Runs the function on traced inputs.
type Function<'w, T> = &'w dyn Fn(Inputs) -> Result<Outcome<T>>;

/// The programs for one signature, each with the tree that its trace returned. There is one for each interval of the sizes.
struct Programs<T> {
    signature: Signature,
    intervals: Vec<(StepVariant, T)>,
}

/// The programs of a step that returns a tree `T`.
pub(super) struct Variants<T> {
    pub pool: Rc<Pool>,
    number: u64,
    /// Names the step in errors. Ranks that call different steps differ in it.
    label: Rc<str>,
    parameters: usize,
    declared: Declared,
    /// In the order of their latest calls, which is the same on all ranks.
    compiled: Vec<Programs<T>>,
    compiles: usize,
    calls: u64,
}

impl<T> Variants<T> {
    pub fn new(pool: Rc<Pool>, parameters: usize, line: &Location) -> Self {
        let number = pool.next_step();
        let names = (0..parameters).map(|position| position.to_string()).collect();
        let declared = Declared { names, most_variants: MOST_VARIANTS, ..Declared::default() };
        let label = format!("step {number} ({line})").into();
        Variants { pool, number, label, parameters, declared, compiled: Vec::new(), compiles: 0, calls: 0 }
    }

    /// Lends the declarations for a change, which the programs so far know nothing of.
    pub fn declare(&mut self) -> &mut Declared {
        self.compiled.clear();
        &mut self.declared
    }

    /// The blocks that the variants own.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.compiled
            .iter()
            .flat_map(|programs| &programs.intervals)
            .flat_map(|(variant, _)| variant.blocks())
    }

    pub fn call(
        &mut self,
        walk: Walk,
        function: Function<T>,
        delivery: Delivery,
    ) -> Result<(&T, Vec<Array>)> {
        let _span = tracing::debug_span!("call", rank = self.pool.rank(), step = self.number).entered();
        let _range = shardstep_device::Range::new(&self.label);
        self.calls += 1;
        let arguments = self.arguments(walk, Walker::new())?;
        arguments
            .tensors
            .iter()
            .try_for_each(|(_, value)| value.check(&self.pool))
            .map_err(|e| self.blame(e))?;
        let index = match self.compiled.iter().rposition(|programs| programs.signature.accepts(&arguments)) {
            Some(index) => index,
            None => self.compile(walk, function)?,
        };
        let Programs { signature, intervals } = &self.compiled[index];
        let sizes = signature.sizes(&arguments).map_err(|error| self.blame(error))?;
        let interval =
            intervals.iter().position(|(variant, _)| variant.signature.covers(&sizes)).unwrap_or(0);
        intervals[interval].0.check(&sizes).map_err(|error| self.blame(error))?;
        let (pool, variant) = (&self.pool, &mut self.compiled[index].intervals[interval].0);
        let inputs = variant.bind(pool, &arguments)?;
        let is_stale = variant.is_stale(&inputs, &sizes);
        let anyone_stale =
            self.agree(&self.compiled[index].intervals[interval].0, &arguments, &sizes, is_stale)?;

        self.compiled[index..].rotate_left(1);
        let programs = self.compiled.last_mut().ok_or_else(|| Error::internal("a variant is gone"))?;
        let (variant, tree) = &mut programs.intervals[interval];
        variant.launch(&self.pool, &arguments, &inputs, &sizes, anyone_stale)?;
        if let (Some(debugger), Some(sightings)) = (&self.pool.debugger, &variant.sightings) {
            debugger.judge(&self.pool.ranks, &self.label, (self.number, self.calls), &sightings.take())?;
        }
        Ok((tree, variant.results(&self.pool, &sizes, delivery)?))
    }

    /// Checks that all ranks make this very call, and tells whether any is stale.
    fn agree(
        &self,
        variant: &StepVariant,
        arguments: &Arguments,
        sizes: &[i64],
        is_stale: bool,
    ) -> Result<bool> {
        let (pool, signature) = (&self.pool, &variant.signature);
        let details = || {
            let call = format!("call number {}", self.calls);
            [variant.describe(&pool.mesh), signature.describe_sizes(sizes), vec![call]].concat()
        };
        let values = || arguments.tensors.iter().map(|(_, value)| value);
        let claims: Vec<_> =
            values().enumerate().filter_map(|(at, value)| Some((at, value.claim(pool)?))).collect();
        let (digest, name) = (digest(&(variant.digest, sizes, self.calls)), |at: usize| {
            format!("`{}`", signature.inputs[at].path)
        });
        let stance = Stance { digest, details: &details, vote: is_stale, claims: &claims, name: &name };
        let anyone_stale = pool.ranks.agree_on(&self.label, &stance)?;
        for (at, _) in claims {
            if let (_, TensorArgument::Array(array)) = &arguments.tensors[at] {
                array.claim.set(None);
            }
        }
        Ok(anyone_stale)
    }

    pub fn plan(&self, walk: Walk, function: Function<T>) -> Result<Plan> {
        let _span = tracing::info_span!("plan", rank = self.pool.rank(), step = self.number).entered();
        let mut signature = self.signature(walk)?;
        signature.assume_bounds();
        let planned = |signature: &Signature| {
            let (traced, _) = self.trace(signature, function)?;
            let module = trace::module(&self.pool, signature, &traced.graph, &self.declared.options);
            Ok((budget::plan(&module)?, module))
        };
        let (whole, module) = planned(&signature)?;
        let parts = intervals(&signature, &whole, &planned, |part| &part.0, MOST_DIVISIONS);
        let reports = parts.iter().map(|(plan, _)| explain(plan)).collect::<Result<_>>()?;
        let report = Report::of_intervals(whole.size_rows(), reports).map_or_else(|| explain(&whole), Ok)?;
        Ok(Plan { report, solution: whole.into_solution(&module).into() })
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
        trace::trace(&self.pool, signature, &self.declared.options, function)
    }

    /// Adds a variant, and gives its position. Ranks that have agreed on every call have the same variants,
    /// so all of them come here, or else the agreement fails.
    fn compile(&mut self, walk: Walk, function: Function<T>) -> Result<usize> {
        let signature = self.signature(walk)?;
        signature.require_bounds().map_err(|error| self.blame(error))?;
        if self.declared.most_variants == 0 {
            return Err(self.blame(Error::new("it must be allowed to keep at least one variant")));
        }
        let (pool, described) = (&self.pool, signature.describe(&self.pool.mesh));
        pool.ranks.agree(&self.label, digest(&signature), &|| described.clone())?;
        let whole = self.planned(&signature, function)?;
        self.compiles += 1;
        if self.compiles == MANY_COMPILES && pool.rank() == 0 {
            self.warn(&described);
        }
        // The memory of the variant that goes is free for the new one.
        self.compiled.drain(..(self.compiled.len() + 1).saturating_sub(self.declared.most_variants));
        let planned = |part: &Signature| self.planned(part, function);
        let parts = intervals(&signature, &whole.0.plan, &planned, |part| &part.0.plan, MOST_DIVISIONS);
        let compile = |(planned, tree)| Ok((StepVariant::compile(&self.pool, &self.label, planned)?, tree));
        let intervals = if parts.is_empty() { vec![whole] } else { parts }
            .into_iter()
            .map(compile)
            .collect::<Result<_>>()?;
        self.pool.compiles.update(|compiles| compiles + 1);
        self.compiled.push(Programs { signature, intervals });
        Ok(self.compiled.len() - 1)
    }

    fn planned(&self, signature: &Signature, function: Function<T>) -> Result<(Planned, T)> {
        let (traced, tree) = self.pool.ranks.slowly("tracing", || self.trace(signature, function))?;
        Ok((Planned::new(&self.pool, &self.label, signature.clone(), traced, &self.declared)?, tree))
    }

    /// Says what has changed since the last call, given the signature of this one.
    fn warn(&self, new: &[String]) {
        let Some(last) = self.compiled.last() else { return };
        let old = last.signature.describe(&self.pool.mesh);
        let Some([old, new]) = difference(old.iter().map(String::as_str), new.iter().map(String::as_str))
        else {
            return;
        };
        let warning = format!(
            "{} has compiled {MANY_COMPILES} variants, as its arguments keep changing: it had {old}, and now has \
             {new}. Take a number as a `Tensor` or a `Dim`, and let a dimension `vary`",
            self.label
        );
        if tracing::event_enabled!(tracing::Level::WARN) {
            tracing::warn!("{warning}");
        } else {
            eprintln!("warning: {warning}");
        }
    }

    fn blame(&self, error: Error) -> Error {
        Error::new(format!("{}: {error}", self.label))
    }
}

/// What `planned` makes of each interval into which the plan of the `whole` would have its range cut. There may be none.
fn intervals<P>(
    signature: &Signature,
    whole: &ShardingPlan,
    planned: &impl Fn(&Signature) -> Result<P>,
    plan_of: fn(&P) -> &ShardingPlan,
    divisions: usize,
) -> Vec<P> {
    let parts = whole.crossover.filter(|_| divisions > 0).map(|at| signature.divided(at));
    let plans = parts.iter().flatten().map(|part| Ok((part, planned(part)?)));
    // The function may refuse all sizes of a part. The whole then refuses those in the calls that have them.
    let divided = |(part, own): (&Signature, P)| {
        let inner = intervals(part, plan_of(&own), planned, plan_of, divisions - 1);
        if inner.is_empty() { vec![own] } else { inner }
    };
    plans.collect::<Result<Vec<_>>>().unwrap_or_default().into_iter().flat_map(divided).collect()
}

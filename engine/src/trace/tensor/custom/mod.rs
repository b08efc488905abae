//! Ops that users define by a rule and a function of shards.

mod definition;
mod equation;

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    rc::Rc,
    sync::Arc,
};

use shardstep_sharding::{Expr, Run};

use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::{
        foreign::{ForeignKernel, Shards},
        graph::{custom::Custom, op::Op},
        results::ResultGroups,
    },
    trace::{
        build::{node, op, variable},
        dim::Dim,
        gradient::{backpropagate::through, checked},
        handle::Tensor,
        placement::Reduce,
        record::{record, with},
    },
};

type Function = dyn Fn(&[Tensor], &Part) -> Vec<Tensor> + Send + Sync;
type Gradient = dyn Fn(&[Tensor], &[Tensor], &[Tensor]) -> Vec<Tensor> + Send + Sync;

/// What computes the shards.
#[derive(Clone)]
enum Body {
    Traced(Arc<Function>),
    /// With the type of each result.
    Kernel(Arc<ForeignKernel>, Vec<DType>),
}

/// An op of your own: a function of shards, and a rule that tells the planner how they may be cut.
///
/// The rule is an equation with a letter for each dimension, such as `"bd,vd->bv"`, or `"ij->ij,i"` for two results.
/// Dimensions with one letter have one size, and are cut alike. A letter that a result lacks leaves a reduction pending in
/// it if it is cut. The function must give the right part of each result for any such cut, empty ones included.
/// [`check`](Operation::check) tries that.
#[derive(Clone)]
#[must_use]
pub struct Operation {
    name: String,
    equation: String,
    whole: String,
    reduce: Reduce,
    pub(crate) linear: Vec<Vec<usize>>,
    body: Body,
    gradient: Option<Arc<Gradient>>,
    /// If there are any, the letter that each mesh axis must cut.
    pub(crate) pins: Vec<Option<char>>,
}

/// The part of each letter that one run of an [`Operation`]'s function is given.
pub struct Part(
    /// Each letter, with its start and its global size.
    Vec<(char, Expr, Expr)>,
);

impl Part {
    /// The global position at which the shards start along `letter`.
    #[track_caller]
    pub fn start(&self, letter: char) -> Dim {
        self.find(letter, |(_, start, _)| start)
    }

    /// The global size along `letter`.
    #[track_caller]
    pub fn size(&self, letter: char) -> Dim {
        self.find(letter, |(.., size)| size)
    }

    #[track_caller]
    fn find(&self, letter: char, pick: fn(&(char, Expr, Expr)) -> &Expr) -> Dim {
        let found = self.0.iter().find(|entry| entry.0 == letter);
        let missing = || Error::new(format!("the equation has no {letter:?}"));
        record("part", &[], || Dim::new(pick(found.ok_or_else(missing)?).clone())).unwrap_or(Dim::FAILED)
    }
}

impl Operation {
    /// An op whose shards are computed by `function`, which may use any op that moves no data between ranks. It gives a
    /// tensor, or an array of them for several results.
    pub fn new<R: Into<Vec<Tensor>>>(
        name: &str,
        equation: &str,
        function: impl Fn(&[Tensor], &Part) -> R + Send + Sync + 'static,
    ) -> Self {
        Self::with(name, equation, Body::Traced(Arc::new(move |shards, part| function(shards, part).into())))
    }

    /// An op whose shards are computed by a kernel of your own, with results of these `types`. A GPU runs the function
    /// `kernel` of the `cuda` source, and the CPU runs `cpu`. The manual's page on kernels says what both are given.
    ///
    /// # Safety
    /// The CUDA source may read only its operands and results, and write only its results, each within its sizes.
    pub unsafe fn kernel(
        name: &str,
        equation: &str,
        types: impl AsRef<[DType]>,
        cuda: &str,
        cpu: impl Fn(&mut Shards) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync + 'static,
    ) -> Self {
        let cpu = Box::new(move |shards: &mut Shards| cpu(shards).map_err(Error::new));
        let kernel = ForeignKernel { name: name.into(), cuda: cuda.into(), cpu };
        Self::with(name, equation, Body::Kernel(Arc::new(kernel), types.as_ref().into()))
    }

    fn with(name: &str, equation: &str, body: Body) -> Self {
        Operation {
            name: name.into(),
            equation: equation.replace(' ', ""),
            whole: String::new(),
            reduce: Reduce::Sum,
            linear: Vec::new(),
            body,
            gradient: None,
            pins: Vec::new(),
        }
    }

    /// Never cuts the dimensions with these letters.
    pub fn whole(mut self, letters: &str) -> Self {
        self.whole += letters;
        self
    }

    /// How the results combine when a letter that the result lacks is cut. By default they are summed.
    pub fn reduce(mut self, reduce: Reduce) -> Self {
        self.reduce = reduce;
        self
    }

    /// Says that the op is linear in these operands together, so that a sum may stay pending through it.
    /// A product is `.linear([0]).linear([1])`, and a sum `.linear([0, 1])`.
    pub fn linear(mut self, operands: impl AsRef<[usize]>) -> Self {
        self.linear.push(operands.as_ref().to_vec());
        self
    }

    /// Gives the op a gradient, which a kernel has no other way to get. From the operands, the results and the results'
    /// gradients, all of them whole tensors, `rule` gives the gradient of each operand, with its shape and type.
    pub fn gradient(
        mut self,
        rule: impl Fn(&[Tensor], &[Tensor], &[Tensor]) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Self {
        self.gradient = Some(Arc::new(rule));
        self
    }

    /// The result on `operands` of an op that has one.
    #[track_caller]
    pub fn apply(&self, operands: impl AsRef<[Tensor]>) -> Tensor {
        let operands = operands.as_ref();
        op("apply", operands, || Ok(self.counted::<1>(operands)?[0]))
    }

    /// The results on `operands` of an op that has `N`: `let [y, scale] = op.results([x]);`.
    #[track_caller]
    pub fn results<const N: usize>(&self, operands: impl AsRef<[Tensor]>) -> [Tensor; N] {
        let operands = operands.as_ref();
        let apply =
            || Ok(self.counted(operands)?.map(|result| variable(|| Ok(result)).unwrap_or(Tensor::FAILED)));
        record("results", operands, apply).unwrap_or([Tensor::FAILED; N])
    }

    /// The same, for any number.
    #[track_caller]
    pub(crate) fn all_results(&self, operands: &[Tensor]) -> Vec<Tensor> {
        record("check", operands, || self.add(operands)).unwrap_or_default()
    }

    /// The letters that may be cut, for operands of these shapes.
    pub(crate) fn cut_letters(&self, shapes: &[&[Expr]]) -> Result<Vec<char>> {
        let equation = self.fit(shapes)?;
        Ok(equation.cut.iter().map(|&letter| equation.letters[letter].0).collect())
    }

    fn counted<const N: usize>(&self, operands: &[Tensor]) -> Result<[Tensor; N]> {
        let others = |results: Vec<Tensor>| self.blame(format!("it has {} results, not {N}", results.len()));
        self.add(operands)?.try_into().map_err(others)
    }

    fn add(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let dtypes = operands.iter().map(|operand| operand.element()).collect::<Result<Vec<_>>>()?;
        let equation = self.fit_tensors(operands)?;
        let symbols = with(|tracer| Ok(tracer.symbols().to_vec()))?;
        let whole = equation.letters.iter().map(|(_, size)| Run { start: 0.into(), len: size.clone() });
        let body = self.trace(&equation, &whole.collect::<Vec<_>>(), &dtypes, &symbols)?;
        let results = body.outputs.iter().map(|output| &body.nodes[output.node]);
        let results = Vec::from_iter(results.map(|result| (result.shape.clone(), result.dtype)));
        let mut hasher = DefaultHasher::new();
        (&self.name, &self.equation, &self.whole, self.reduce, &self.linear, &self.pins, body.digest())
            .hash(&mut hasher);
        let function = match &self.body {
            Body::Traced(function) => Arc::as_ptr(function).addr(),
            Body::Kernel(kernel, _) => Arc::as_ptr(kernel).addr(),
        };
        let op = Op::Custom(Arc::new(Custom {
            definition: Arc::new(self.clone()),
            digest: hasher.finish(),
            functions: [function, self.gradient.as_ref().map_or(0, |rule| Arc::as_ptr(rule).addr())],
            results: results.clone(),
        }));
        let results = match &results[..] {
            [(shape, dtype)] => vec![node(op, operands, shape.clone(), *dtype)?],
            _ => with(|tracer| tracer.add_producer(op, operands, results))?,
        };
        let own = self.clone();
        with(|tracer| {
            let id = tracer.graph.nodes.producer(tracer.id(results[0])?);
            tracer
                .op_rules
                .insert(id, Rc::new(move |operands, results, all| own.pull_back(operands, results, all)));
            Ok(results)
        })
    }

    fn pull_back(
        &self,
        operands: &[Tensor],
        results: &[Tensor],
        gradients: &[Option<Tensor>],
    ) -> Result<Vec<Option<Tensor>>> {
        match (&self.gradient, &self.body) {
            (Some(rule), _) => {
                let filled = gradients
                    .iter()
                    .zip(results)
                    .map(|(given, result)| given.unwrap_or_else(|| result.zeros_like()));
                checked(rule(operands, results, &Vec::from_iter(filled)), operands)
                    .map_err(|cause| self.blame(cause))
            }
            (None, Body::Traced(function)) => {
                let letters = self.fit_tensors(operands)?.letters;
                let whole =
                    Part(letters.into_iter().map(|(letter, size)| (letter, 0.into(), size)).collect());
                through(&|operands| Ok(function(operands, &whole)), operands, gradients)
            }
            (None, Body::Kernel(..)) => {
                Err(self.blame("a kernel has no gradient until `gradient` gives it one"))
            }
        }
    }

    fn blame(&self, cause: impl fmt::Display) -> Error {
        Error::new(format!("the op `{}` ({}): {cause}", self.name, self.equation))
    }
}

/// Lets the function of an [`Operation`] give one tensor or several.
#[doc(hidden)]
impl From<Tensor> for Vec<Tensor> {
    fn from(tensor: Tensor) -> Self {
        vec![tensor]
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.equation)
    }
}

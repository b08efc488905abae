//! Ops that users define by a rule and a function of shards.

use std::{
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    rc::Rc,
    sync::Arc,
};

use shardstep_sharding::{Expr, Factor, Linear, Reduction, Rule, Run};

use crate::{
    error::{Error, Result},
    ir::{
        graph::{
            Graph,
            custom::{Custom, Definition, ShardType},
            op::Op,
        },
        size::Symbol,
    },
    trace::{
        build::{node, op, show_shape, show_size},
        dim::Dim,
        function::trace,
        handle::Tensor,
        placement::Reduce,
        record::{record, with},
    },
};

type Body = dyn Fn(&[Tensor], &Part) -> Tensor + Send + Sync;

/// An op of your own: a function of shards, and a rule that tells the planner how they may be cut.
///
/// The rule is an equation with a letter for each dimension, such as `"bd,vd->bv"`. Dimensions with one letter
/// have one size, and are cut alike. A letter that the result lacks leaves a reduction pending if it is cut.
/// The function must give the right part of the result for any such cut, empty ones included.
#[derive(Clone)]
#[must_use]
pub struct Operation {
    name: String,
    equation: String,
    whole: String,
    reduce: Reduce,
    linear: Vec<Vec<usize>>,
    body: Arc<Body>,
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
    /// An op whose shards are computed by `function`, which may use any op that moves no data between ranks.
    pub fn new(
        name: &str,
        equation: &str,
        function: impl Fn(&[Tensor], &Part) -> Tensor + Send + Sync + 'static,
    ) -> Self {
        let (name, equation, body) = (name.into(), equation.replace(' ', ""), Arc::new(function));
        Operation { name, equation, whole: String::new(), reduce: Reduce::Sum, linear: Vec::new(), body }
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

    /// The op's result on `operands`.
    #[track_caller]
    pub fn apply(&self, operands: impl AsRef<[Tensor]>) -> Tensor {
        let operands = operands.as_ref();
        op("apply", operands, || {
            let dtypes = operands.iter().map(|operand| operand.element()).collect::<Result<Vec<_>>>()?;
            let equation = self.fit_tensors(operands)?;
            let symbols = with(|tracer| Ok(tracer.symbols().to_vec()))?;
            let whole = equation.letters.iter().map(|(_, size)| Run { start: 0.into(), len: size.clone() });
            let body = self.trace(&equation, &whole.collect::<Vec<_>>(), &dtypes, &symbols)?;
            let result = &body.nodes[body.outputs[0].node];
            let mut hasher = DefaultHasher::new();
            (&self.name, &self.equation, &self.whole, self.reduce, &self.linear, body.digest())
                .hash(&mut hasher);
            let (digest, function) = (hasher.finish(), Arc::as_ptr(&self.body).addr());
            let custom = Custom { definition: Arc::new(self.clone()), digest, function };
            let (result, own) = (
                node(Op::Custom(Arc::new(custom)), operands, result.shape.clone(), result.dtype)?,
                self.clone(),
            );
            with(|tracer| {
                tracer.decompositions.insert(
                    tracer.id(result)?,
                    Rc::new(move |operands| Ok(vec![own.on_whole_tensors(operands)?])),
                );
                Ok(result)
            })
        })
    }

    /// The ops of the function, on global tensors of the trace under way.
    fn on_whole_tensors(&self, operands: &[Tensor]) -> Result<Tensor> {
        let letters = self.fit_tensors(operands)?.letters;
        let whole = Part(letters.into_iter().map(|(letter, size)| (letter, 0.into(), size)).collect());
        Ok((self.body)(operands, &whole))
    }

    fn blame(&self, cause: impl fmt::Display) -> Error {
        Error::new(format!("the op `{}` ({}): {cause}", self.name, self.equation))
    }

    /// The equation, for operands of these shapes.
    fn fit(&self, shapes: &[&[Expr]]) -> Result<Equation> {
        self.read(shapes).map_err(|cause| self.blame(cause))
    }

    fn fit_tensors(&self, operands: &[Tensor]) -> Result<Equation> {
        let shapes = operands.iter().map(|operand| operand.extents()).collect::<Result<Vec<_>>>()?;
        self.fit(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    fn read(&self, shapes: &[&[Expr]]) -> Result<Equation> {
        let (operands, result) =
            self.equation.split_once("->").ok_or_else(|| Error::new("it has no `->`"))?;
        let operands: Vec<_> = operands.split(',').collect();
        ensure!(operands.len() == shapes.len(), "it takes {} operands, not {}", operands.len(), shapes.len());
        let mut letters: Vec<(char, Expr)> = Vec::new();
        for (word, shape) in operands.iter().zip(shapes) {
            ensure!(word.chars().count() == shape.len(), "{word:?} does not fit {}", show_shape(shape));
            for (letter, size) in word.chars().zip(*shape) {
                ensure!(letter.is_ascii_alphabetic(), "{letter:?} is not a letter");
                match letters.iter().find(|known| known.0 == letter) {
                    Some((_, known)) => ensure!(
                        known == size,
                        "{letter:?} is both {} and {}",
                        show_size(known),
                        show_size(size)
                    ),
                    None => letters.push((letter, size.clone())),
                }
            }
        }
        let find = |letter: char| {
            let missing = || Error::new(format!("no operand has {letter:?}"));
            letters.iter().position(|known| known.0 == letter).ok_or_else(missing)
        };
        let positions = |word: &str| {
            let repeats = word.char_indices().any(|(at, letter)| word[..at].contains(letter));
            ensure!(!repeats, "{word:?} repeats a letter");
            word.chars().map(find).collect::<Result<Vec<_>>>()
        };
        let whole = self.whole.chars().map(find).collect::<Result<_>>()?;
        let is_fit = |group: &Vec<usize>| !group.is_empty() && group.iter().all(|&at| at < shapes.len());
        ensure!(self.linear.iter().all(is_fit), "`linear` must name some of its {} operands", shapes.len());
        let (operands, result) =
            (operands.into_iter().map(positions).collect::<Result<_>>()?, positions(result)?);
        Ok(Equation { letters, operands, result, whole })
    }

    /// The graph of the function, for shards that have the given run of each letter.
    fn trace(
        &self,
        equation: &Equation,
        runs: &[Run],
        dtypes: &[crate::dtype::DType],
        symbols: &[Symbol],
    ) -> Result<Graph> {
        let shape = |word: &[usize]| Vec::from_iter(word.iter().map(|&letter| runs[letter].len.clone()));
        let part = |((letter, size), run): (&(char, Expr), &Run)| (*letter, run.start.clone(), size.clone());
        let traced = trace(|inputs| {
            symbols.iter().try_for_each(|symbol| inputs.symbol(symbol.clone()).map(drop))?;
            let shards = equation
                .operands
                .iter()
                .zip(dtypes)
                .map(|(word, &dtype)| inputs.tensor("shard", shape(word), dtype));
            let shards = shards.collect::<Result<Vec<_>>>()?;
            let result = (self.body)(&shards, &Part(equation.letters.iter().zip(runs).map(part).collect()));
            let (found, wanted) = (result.extents()?, shape(&equation.result));
            ensure!(
                found == wanted,
                "its function gives {}, not {}",
                show_shape(&found),
                show_shape(&wanted)
            );
            Ok(vec![(result, None)])
        });
        let traced = traced.and_then(|traced| traced.graph.refuse_sizes_from_data("it").map(|()| traced));
        let traced = traced.and_then(|traced| traced.graph.refuse_loops().map(|()| traced));
        let traced = traced.map_err(|cause| self.blame(cause))?;
        let moves =
            traced.graph.nodes.iter().any(|node| matches!(node.op, Op::Place { .. } | Op::Relabel { .. }));
        if moves || traced.seed.is_some() {
            return Err(self.blame("its function may neither place tensors nor draw random numbers"));
        }
        Ok(Rc::unwrap_or_clone(traced.graph))
    }
}

impl Definition<Op> for Operation {
    fn name(&self) -> &str {
        &self.name
    }

    fn rule(&self, shapes: &[&[Expr]]) -> Result<Rule> {
        let equation = self.fit(shapes)?;
        let cut: Vec<_> =
            (0..equation.letters.len()).filter(|letter| !equation.whole.contains(letter)).collect();
        let factors =
            |word: &Vec<usize>| word.iter().map(|letter| cut.iter().position(|c| c == letter)).collect();
        let factor = |letter| match equation.result.contains(letter) {
            true => Factor::Free,
            false => Factor::Reduced(self.reduce.reduction()),
        };
        let linear = |operands: &Vec<usize>| Linear { operands: operands.clone(), over: &[Reduction::Sum] };
        Ok(Rule {
            factors: cut.iter().map(factor).collect(),
            operands: equation.operands.iter().map(factors).collect(),
            result: factors(&equation.result),
            linear: self.linear.iter().map(linear).collect(),
            work: equation.letters.iter().map(|(_, size)| size).product(),
            ..Rule::default()
        })
    }

    fn on_shards(&self, operands: &[ShardType], symbols: &[Symbol]) -> Result<(Graph, Vec<Expr>)> {
        let equation = self.fit(&Vec::from_iter(operands.iter().map(|operand| operand.shape)))?;
        let mut runs = vec![Run { start: 0.into(), len: 0.into() }; equation.letters.len()];
        for (word, operand) in equation.operands.iter().zip(operands) {
            word.iter().zip(&operand.runs).for_each(|(&letter, run)| runs[letter] = run.clone());
        }
        let dtypes: Vec<_> = operands.iter().map(|operand| operand.dtype).collect();
        let shape = equation.result.iter().map(|&letter| equation.letters[letter].1.clone()).collect();
        Ok((self.trace(&equation, &runs, &dtypes, symbols)?, shape))
    }
}

impl fmt::Debug for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.equation)
    }
}

/// An [`Operation`]'s equation for given operands. Words are lists of positions among the letters.
struct Equation {
    pub letters: Vec<(char, Expr)>,
    pub operands: Vec<Vec<usize>>,
    pub result: Vec<usize>,
    whole: Vec<usize>,
}

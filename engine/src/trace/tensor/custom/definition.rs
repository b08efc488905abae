//! An op of the user's as the compiler takes it: its factor rule, and its graph for given shards.

use std::rc::Rc;

use shardstep_sharding::{Expr, Factor, Linear, Pin, Reduction, Rule, Run};

use super::{Body, Operation, Part, equation::Equation};
use crate::{
    dtype::DType,
    error::Result,
    ir::{
        foreign::{Foreign, ForeignShard},
        graph::{
            Graph,
            custom::{Definition, ShardType},
            op::Op,
        },
        size::Symbol,
    },
    trace::{
        build::show_shape,
        function::trace,
        handle::Tensor,
        record::{record, with},
    },
};

impl Operation {
    /// The equation, for operands of these shapes.
    pub(super) fn fit(&self, shapes: &[&[Expr]]) -> Result<Equation> {
        let equation =
            Equation::read(&self.equation, &self.whole, shapes).map_err(|cause| self.blame(cause))?;
        let is_fit = |group: &Vec<usize>| !group.is_empty() && group.iter().all(|&at| at < shapes.len());
        match self.linear.iter().all(is_fit) {
            true => Ok(equation),
            false => Err(self.blame(format!("`linear` must name some of its {} operands", shapes.len()))),
        }
    }

    pub(super) fn fit_tensors(&self, operands: &[Tensor]) -> Result<Equation> {
        let shapes = operands.iter().map(|operand| operand.extents()).collect::<Result<Vec<_>>>()?;
        self.fit(&shapes.iter().map(Vec::as_slice).collect::<Vec<_>>())
    }

    /// The graph of the function, for shards that have the given run of each letter.
    pub(super) fn trace(
        &self,
        equation: &Equation,
        runs: &[Run],
        dtypes: &[DType],
        symbols: &[Symbol],
    ) -> Result<Graph> {
        let shape = |word: &[usize]| Vec::from_iter(word.iter().map(|&letter| runs[letter].len.clone()));
        let part = |((letter, size), run): (&(char, Expr), &Run)| (*letter, run.start.clone(), size.clone());
        let shards = |words: &[Vec<usize>], dtypes: &[DType]| {
            let starts = |word: &[usize]| word.iter().map(|&letter| runs[letter].start.clone()).collect();
            let shard = |(word, &dtype): (&Vec<usize>, _)| ForeignShard {
                shape: shape(word),
                starts: starts(word),
                dtype,
            };
            Vec::from_iter(words.iter().zip(dtypes).map(shard))
        };
        let traced = trace(|inputs| {
            symbols.iter().try_for_each(|symbol| inputs.symbol(symbol.clone()).map(drop))?;
            let (operands, count) = (shards(&equation.operands, dtypes), equation.results.len());
            let tensors =
                operands.iter().map(|shard| inputs.tensor("shard", shard.shape.clone(), shard.dtype));
            let tensors = tensors.collect::<Result<Vec<_>>>()?;
            let results = match &self.body {
                Body::Traced(function) => {
                    function(&tensors, &Part(equation.letters.iter().zip(runs).map(part).collect()))
                }
                Body::Kernel(kernel, types) => {
                    ensure!(types.len() == count, "it has {} types for {count} results", types.len());
                    let foreign = Foreign {
                        kernel: kernel.clone(),
                        operands,
                        results: shards(&equation.results, types),
                    };
                    let results =
                        foreign.results.iter().map(|shard| (shard.shape.clone(), shard.dtype)).collect();
                    let add = || {
                        with(|tracer| tracer.add_producer(Op::Foreign(Box::new(foreign)), &tensors, results))
                    };
                    record("kernel", &tensors, add).unwrap_or_default()
                }
            };
            ensure!(results.len() == count, "its function gives {} results, not {count}", results.len());
            for (result, word) in results.iter().zip(&equation.results) {
                let (found, wanted) = (result.extents()?, shape(word));
                ensure!(
                    found == wanted,
                    "its function gives {}, not {}",
                    show_shape(&found),
                    show_shape(&wanted)
                );
            }
            Ok(results.into_iter().map(|result| (result, None)).collect())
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
        let Equation { letters, operands, results, cut } = self.fit(shapes)?;
        let factors =
            |word: &Vec<usize>| word.iter().map(|letter| cut.iter().position(|c| c == letter)).collect();
        let factor = |letter| match results.iter().all(|word| word.contains(letter)) {
            true => Factor::Free,
            false => Factor::Reduced(self.reduce.reduction()),
        };
        let linear = |operands: &Vec<usize>| Linear { operands: operands.clone(), over: &[Reduction::Sum] };
        let pin = |(axis, &pinned)| Pin {
            axis,
            factor: cut.iter().position(|&letter| Some(letters[letter].0) == pinned),
        };
        let mut rule = Rule {
            factors: cut.iter().map(factor).collect(),
            operands: operands.iter().map(factors).collect(),
            results: results.iter().map(factors).collect(),
            linear: self.linear.iter().map(linear).collect(),
            pins: self.pins.iter().enumerate().map(pin).collect(),
            work: letters.iter().map(|(_, size)| size).product(),
            ..Rule::default()
        };
        if results.len() == 1 {
            rule.result = rule.results.remove(0);
        }
        Ok(rule)
    }

    fn on_shards(&self, operands: &[ShardType], symbols: &[Symbol]) -> Result<(Graph, Vec<Vec<Expr>>)> {
        let equation = self.fit(&Vec::from_iter(operands.iter().map(|operand| operand.shape)))?;
        let mut runs = vec![Run { start: 0.into(), len: 0.into() }; equation.letters.len()];
        for (word, operand) in equation.operands.iter().zip(operands) {
            word.iter().zip(&operand.runs).for_each(|(&letter, run)| runs[letter] = run.clone());
        }
        let dtypes: Vec<_> = operands.iter().map(|operand| operand.dtype).collect();
        let shape =
            |word: &Vec<usize>| word.iter().map(|&letter| equation.letters[letter].1.clone()).collect();
        Ok((self.trace(&equation, &runs, &dtypes, symbols)?, equation.results.iter().map(shape).collect()))
    }
}

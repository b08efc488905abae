//! One compiled form of a step: its program, and the blocks that its inputs and results lie in.

use std::rc::Rc;

use shardstep_sharding::{Expr, Layout, Mesh, Var};

use super::{
    op_info::OpInfo,
    signature::{Arguments, Declared, Input, Signature},
    trace::module,
};
use crate::{
    backend::executor::{Block, Executable, Invocation},
    dtype::DType,
    error::{Error, OutOfRange, Result},
    ir::{dag::Guard, graph::Node, size::Symbol},
    passes::{
        instruments::{Instruments, Sightings},
        module::Module,
        shard::plan::ShardingPlan,
    },
    runtime::{
        arrays::{
            array::{Array, ShardWindow},
            form::{Form, Storage},
        },
        pools::{
            lockstep::digest,
            pool::{LoadedProgram, Pool},
            random::RandomState,
        },
        trees::argument::{Passing, TensorArgument},
    },
    trace::function::Traced,
};

/// An array up to this size that is passed by value is copied, so that a new one needs no new capture.
const SMALL_BYTES: usize = 1 << 20;

pub(super) struct StepVariant {
    pub signature: Signature,
    label: Rc<str>,
    /// What the latest call saw, in the debug mode.
    pub sightings: Option<Sightings>,
    /// Covers the signature and the graph.
    pub digest: u64,
    graph_digest: u64,
    guards: Vec<Guard>,
    executable: Box<dyn Executable>,
    slots: Vec<InputSlot>,
    seed: Option<Block>,
    results: Vec<Returned>,
    /// Those of `results`, and then those of `reported`.
    result_blocks: Vec<Block>,
    /// The sizes from the data that the host reads, with their numbers.
    reported: Vec<(usize, Symbol)>,
}

/// Where an input is copied to when it is not used where it lies.
struct InputSlot {
    /// Laid out for the bounds of the input's sizes.
    storage: Storage,
    /// Whether all arrays are copied. Host data and arrays with a window always are.
    takes_arrays: bool,
    /// Whether the program writes the input.
    is_updated: bool,
    block: Option<Block>,
}

/// A result, as the program leaves it.
struct Returned {
    dtype: DType,
    shape: Vec<Expr>,
    layout: Layout,
    storage: Storage,
    /// Its form in the latest call, which the next one is likely to share.
    form: Option<Rc<Form>>,
}

/// A variant that has its plan, and no program yet.
pub(super) struct Planned {
    signature: Signature,
    traced: Traced,
    module: Module,
    pub plan: ShardingPlan,
    /// Of the signature and the graph, and of the graph alone.
    digests: [u64; 2],
}

impl Planned {
    /// All ranks call this together, in the step named `label`.
    pub fn new(
        pool: &Pool,
        label: &str,
        signature: Signature,
        traced: Traced,
        declared: &Declared,
    ) -> Result<Self> {
        let (graph, options) = (&traced.graph, &declared.options);
        let sightings = pool.debugger.as_ref().map(|_| Sightings::default());
        let uncaptured =
            declared.capture_if.iter().flat_map(|wanted| OpInfo::refused(graph, wanted)).collect();
        let module = Module {
            instruments: Instruments { uncaptured, sightings },
            ..module(pool, &signature, graph, options)
        };
        let followed = options.solution.as_ref().map(|solution| solution.cost());
        let graph_digest = digest(&(
            module.digest(),
            options.memory_limit,
            followed,
            &module.instruments.uncaptured,
            declared.most_variants,
        ));
        let digest = digest(&(&signature, graph_digest));
        pool.ranks.agree(label, digest, &|| describe(&signature, graph_digest, &pool.mesh))?;
        Ok(Planned { plan: pool.plan(&module)?, signature, traced, module, digests: [digest, graph_digest] })
    }
}

impl StepVariant {
    /// All ranks call this together, in the step named `label`.
    pub fn compile(pool: &Pool, label: &Rc<str>, planned: Planned) -> Result<Self> {
        let Planned { signature, traced, module, plan, digests: [digest, graph_digest] } = planned;
        let (graph, sightings) = (&traced.graph, module.instruments.sightings.clone());
        let LoadedProgram { executable, layouts, guards } = pool.compile(label, &module, plan)?;

        let slot = |input: &Input| {
            let storage = Storage::new(input.dtype, &signature.shape(input), &input.layout, pool);
            let takes_arrays =
                input.is_varied() || input.access == Passing::ByValue && storage.bytes <= SMALL_BYTES;
            InputSlot { storage, takes_arrays, is_updated: false, block: None }
        };
        let mut slots: Vec<_> = signature.inputs.iter().map(slot).collect();
        let mut results = Vec::new();
        for (output, layout) in graph.outputs.iter().zip(layouts) {
            match output.updates {
                Some(input) => slots[input].is_updated = true,
                None => results.push(Returned::new(&graph.nodes[output.node], layout, pool)),
            }
        }
        let block = |(position, result): (usize, &Returned)| {
            allocate(pool, result.storage.bytes, format!("room for result {position} of {label}"))
        };
        let result_blocks = results.iter().enumerate().map(block).collect::<Result<_>>()?;
        results.truncate(results.len() - traced.reported.len());
        let reported = traced.reported.iter().map(|&id| (id, graph.symbols[id].clone())).collect();
        let seed = traced
            .seed
            .map(|_| allocate(pool, size_of::<u64>(), format!("the seed of {label}")))
            .transpose()?;
        let label = label.clone();
        Ok(StepVariant {
            signature,
            label,
            sightings,
            digest,
            graph_digest,
            guards,
            executable,
            slots,
            seed,
            results,
            result_blocks,
            reported,
        })
    }

    /// The blocks that it owns.
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.slots.iter().filter_map(|slot| slot.block.as_ref()).chain(&self.seed).chain(&self.result_blocks)
    }

    pub fn describe(&self, mesh: &Mesh) -> Vec<String> {
        describe(&self.signature, self.graph_digest, mesh)
    }

    /// Fails unless the values of the unbacked sizes meet the graph's guards.
    pub fn check(&self, sizes: &[i64]) -> Result {
        let size = |var: &Var| sizes[var.id];
        for Guard { value, limit, what, source } in &self.guards {
            let (value, limit) = (value.eval(&size), limit.eval(&size));
            if value > limit {
                let (line, given) = (source.line, self.signature.describe_sizes(sizes).join(", "));
                return Err(Error::new(format!(
                    "at {line}, {what}, {value}, exceeds {limit}, given {given}"
                )));
            }
        }
        Ok(())
    }

    /// A block for each input, to which those that need it have been copied.
    pub fn bind(&mut self, pool: &Pool, arguments: &Arguments) -> Result<Vec<Block>> {
        let mut inputs = Vec::with_capacity(self.slots.len() + 1);
        for ((slot, input), (_, value)) in
            self.slots.iter_mut().zip(&self.signature.inputs).zip(&arguments.tensors)
        {
            inputs.push(slot.bind(pool, value, || format!("room for `{}` in {}", input.path, self.label))?);
        }
        if let Some(block) = &self.seed {
            pool.executor.write(block, 0, &pool.random.get().key().to_ne_bytes())?;
            inputs.push(block.clone());
        }
        Ok(inputs)
    }

    pub fn is_stale(&self, inputs: &[Block], sizes: &[i64]) -> bool {
        self.executable.is_stale(&Invocation { inputs, results: &self.result_blocks, sizes })
    }

    /// Starts the program on the bound inputs, and returns updates that were made in slots to their arrays.
    pub fn launch(
        &mut self,
        pool: &Pool,
        arguments: &Arguments,
        inputs: &[Block],
        sizes: &[i64],
        prepare: bool,
    ) -> Result {
        let call = Invocation { inputs, results: &self.result_blocks, sizes };
        if prepare {
            let _span = tracing::info_span!("prepare", rank = pool.rank()).entered();
            pool.ranks.slowly("capturing", || self.executable.prepare(&call))?;
        }
        let _span = tracing::debug_span!("replay", rank = pool.rank()).entered();
        self.executable.launch(&call)?;
        if self.seed.is_some() {
            pool.random.update(RandomState::advanced);
        }
        for ((slot, block), (_, value)) in self.slots.iter().zip(inputs).zip(&arguments.tensors) {
            if let TensorArgument::Array(array) = value
                && slot.is_updated
                && slot.copies(array)
            {
                pool.copy(
                    block,
                    array.block()?,
                    &array.form.moves(slot.storage.position(), array.position()),
                )?;
            }
        }
        Ok(())
    }

    /// `sizes`, and after them those from the data. Reading these waits for the call to end.
    fn with_reported(&self, pool: &Pool, sizes: &[i64]) -> Result<Vec<i64>> {
        let mut sizes = sizes.to_vec();
        for ((id, symbol), block) in self.reported.iter().zip(&self.result_blocks[self.results.len()..]) {
            let mut bytes = [0; size_of::<i64>()];
            pool.executor.read(block, 0, &mut bytes)?;
            let value = i64::from_ne_bytes(bytes);
            let nearest = symbol.nearest(value);
            if nearest != value {
                let cause = OutOfRange { name: symbol.name.clone(), value, bound: nearest as usize };
                return Err(Error::of_size(&self.label, cause));
            }
            sizes.resize(*id, 0);
            sizes.push(value);
        }
        Ok(sizes)
    }

    /// The results of the call that was just launched, with their true shapes.
    pub fn results(&mut self, pool: &Rc<Pool>, sizes: &[i64], delivery: Delivery) -> Result<Vec<Array>> {
        let sizes = &self.with_reported(pool, sizes)?;
        let array = |(result, block): (&mut Returned, &Block)| {
            let form = result.form(pool, sizes);
            if delivery == Delivery::Lend {
                let strides = &result.storage.strides;
                let window =
                    (!form.has_strides(strides)).then(|| ShardWindow { offset: 0, strides: strides.clone() });
                return Ok(Array { window, ..Array::new(pool, form, Some(block.clone())) });
            }
            Array::copied(pool, form, block, result.storage.position(), self.label.clone())
        };
        self.results.iter_mut().zip(&self.result_blocks).map(array).collect()
    }
}

fn describe(signature: &Signature, graph_digest: u64, mesh: &Mesh) -> Vec<String> {
    let mut lines = signature.describe(mesh);
    lines.push(format!("a function whose graph and settings have the digest {graph_digest:016x}"));
    lines
}

fn allocate(pool: &Pool, bytes: usize, purpose: String) -> Result<Block> {
    pool.allocate(bytes, move |_| purpose.clone())
}

impl InputSlot {
    fn copies(&self, array: &Array) -> bool {
        self.takes_arrays || array.window.is_some()
    }

    fn bind(
        &mut self,
        pool: &Pool,
        value: &TensorArgument,
        purpose: impl FnOnce() -> String,
    ) -> Result<Block> {
        let block = match (value, &self.block) {
            (TensorArgument::Array(array), _) if !self.copies(array) => return array.block().cloned(),
            (_, Some(block)) => block.clone(),
            (_, None) => self.block.insert(allocate(pool, self.storage.bytes, purpose())?).clone(),
        };
        match value {
            TensorArgument::Host(host) => host.write(pool, &block, &self.storage.strides)?,
            TensorArgument::Array(array) => {
                pool.copy(
                    array.block()?,
                    &block,
                    &array.form.moves(array.position(), self.storage.position()),
                )?;
            }
        }
        Ok(block)
    }
}

impl Returned {
    fn new(node: &Node, layout: Layout, pool: &Pool) -> Self {
        let storage = Storage::new(node.dtype, &node.shape, &layout, pool);
        Returned { dtype: node.dtype, shape: node.shape.clone(), layout, storage, form: None }
    }

    /// Chunks are cut by the live sizes in the program as well, so a rank's shard is the same in both.
    fn form(&mut self, pool: &Pool, sizes: &[i64]) -> Rc<Form> {
        let extent = |extent: &Expr| usize::try_from(extent.eval(&|var| sizes[var.id])).unwrap_or(0);
        let shape: Vec<_> = self.shape.iter().map(extent).collect();
        self.form.take_if(|form| form.shape != shape);
        self.form
            .get_or_insert_with(|| Rc::new(Form::new(self.dtype, shape, self.layout.clone(), pool)))
            .clone()
    }
}

/// How a call hands over its results.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delivery {
    Copy,
    /// Left in the variant's own blocks, where rows that vary lie as far apart as at their bound.
    Lend,
}

//! One compiled form of a step: its program, and the blocks that its inputs and results lie in.

use std::rc::Rc;

use shardstep_sharding::{Expr, Layout, Mesh, Var};

use super::{
    Array,
    argument::{Access, Value},
    call::Delivery,
    form::{Form, Storage},
    lockstep::digest,
    pool::{Loaded, Pool},
    signature::{Arguments, Input, Signature},
    trace,
};
use crate::{
    DType, Error, Result,
    compile::Options,
    executor::{Block, Call, Executable},
    graph::{Guard, Node, Traced},
};

/// An array up to this size that is passed by value is copied, so that a new one needs no new capture.
const SMALL_BYTES: usize = 1 << 20;

pub(super) struct Variant {
    pub signature: Signature,
    /// Covers the signature and the graph.
    pub digest: u64,
    graph_digest: u64,
    guards: Vec<Guard>,
    executable: Box<dyn Executable>,
    slots: Vec<Slot>,
    seed: Option<Block>,
    /// The inputs of the call under way; empty between calls, so that the caller's arrays are not kept.
    inputs: Vec<Block>,
    results: Vec<Returned>,
    result_blocks: Vec<Block>,
}

/// Where an input is copied to when it is not used where it lies.
struct Slot {
    /// Laid out for the bounds of the input's sizes.
    storage: Storage,
    /// Whether arrays are copied. Host data always is.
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

impl Variant {
    /// All ranks call this together, in the step named `label`.
    pub fn compile(
        pool: &Pool,
        label: &str,
        signature: Signature,
        traced: Traced,
        options: &Options,
    ) -> Result<Self> {
        let graph = &traced.graph;
        let request = trace::request(pool, &signature, graph, options);
        let graph_digest =
            digest(&(request.digest(), options.memory_limit, options.solution.as_ref().map(|s| s.cost())));
        let digest = digest(&(&signature, graph_digest));
        pool.agree(label, digest, &|| describe(&signature, graph_digest, &pool.mesh))?;
        let Loaded { executable, layouts, guards } = pool.compile(&request)?;

        let slot = |input: &Input| {
            let storage = Storage::new(input.dtype, &signature.shape(input), &input.layout, &pool.mesh);
            let takes_arrays =
                input.is_varied() || input.access == Access::ByValue && storage.bytes <= SMALL_BYTES;
            Slot { storage, takes_arrays, is_updated: false, block: None }
        };
        let mut slots: Vec<_> = signature.inputs.iter().map(slot).collect();
        let mut results = Vec::new();
        for (output, layout) in graph.outputs.iter().zip(layouts) {
            match output.updates {
                Some(input) => slots[input].is_updated = true,
                None => results.push(Returned::new(&graph.nodes[output.node], layout, &pool.mesh)),
            }
        }
        let block =
            |result: &Returned| pool.allocate(result.storage.bytes, || format!("a result of {label}"));
        let result_blocks = results.iter().map(block).collect::<Result<_>>()?;
        let seed = traced.seed.map(|_| pool.allocate(size_of::<u64>(), || "a seed".into())).transpose()?;
        let inputs = Vec::new();
        Ok(Variant {
            signature,
            digest,
            graph_digest,
            guards,
            executable,
            slots,
            seed,
            inputs,
            results,
            result_blocks,
        })
    }

    pub fn describe(&self, mesh: &Mesh) -> Vec<String> {
        describe(&self.signature, self.graph_digest, mesh)
    }

    /// The value of each unbacked size, checked against its range and the graph's guards.
    pub fn sizes(&self, arguments: &Arguments) -> Result<Vec<i64>> {
        let sizes = self.signature.sizes(arguments)?;
        let size = |var: &Var| sizes[var.id];
        for Guard { value, limit, what, source } in &self.guards {
            let (value, limit) = (value.eval(&size), limit.eval(&size));
            if value > limit {
                let (line, given) = (source.line, self.signature.describe_sizes(&sizes).join(", "));
                return Err(Error::new(format!(
                    "at {line}, {what}, {value}, exceeds {limit}, given {given}"
                )));
            }
        }
        Ok(sizes)
    }

    /// Finds a block for each input, and copies those that need it.
    pub fn bind(&mut self, pool: &Pool, arguments: &Arguments, seed: u64) -> Result {
        self.inputs.clear();
        for ((slot, input), (_, value)) in
            self.slots.iter_mut().zip(&self.signature.inputs).zip(&arguments.tensors)
        {
            self.inputs.push(slot.bind(pool, value, &input.path)?);
        }
        if let Some(block) = &self.seed {
            pool.executor.write(block, 0, &seed.to_ne_bytes())?;
            self.inputs.push(block.clone());
        }
        Ok(())
    }

    pub fn is_stale(&self, sizes: &[i64]) -> bool {
        self.executable.is_stale(&Call { inputs: &self.inputs, results: &self.result_blocks, sizes })
    }

    /// Starts the program on the bound inputs, and returns updates that were made in slots to their arrays.
    pub fn launch(&mut self, pool: &Pool, arguments: &Arguments, sizes: &[i64], prepare: bool) -> Result {
        let call = Call { inputs: &self.inputs, results: &self.result_blocks, sizes };
        if prepare {
            let _span = tracing::info_span!("prepare", rank = pool.rank()).entered();
            pool.slowly("capturing", || self.executable.prepare(&call))?;
        }
        tracing::debug_span!("replay", rank = pool.rank()).in_scope(|| self.executable.launch(&call))?;
        for ((slot, block), (_, value)) in
            self.slots.iter().zip(self.inputs.drain(..)).zip(&arguments.tensors)
        {
            if let (true, Value::Array(array)) = (slot.is_updated && slot.takes_arrays, value) {
                let moves = array.form.moves(&slot.storage.strides, &array.form.storage.strides);
                pool.executor.copy(&block, array.block()?, &moves)?;
            }
        }
        Ok(())
    }

    /// The results of the call that was just launched, with their true shapes.
    pub fn results(&mut self, pool: &Rc<Pool>, sizes: &[i64], delivery: Delivery) -> Result<Vec<Array>> {
        let array = |(result, block): (&mut Returned, &Block)| {
            let form = result.form(pool, sizes);
            if delivery == Delivery::Lend && form.storage.strides == result.storage.strides {
                return Ok(Array::new(pool, form, Some(block.clone())));
            }
            Array::copied(pool, form, block, &result.storage.strides)
        };
        self.results.iter_mut().zip(&self.result_blocks).map(array).collect()
    }
}

fn describe(signature: &Signature, graph_digest: u64, mesh: &Mesh) -> Vec<String> {
    let mut lines = signature.describe(mesh);
    lines.push(format!("a function whose graph and settings have the digest {graph_digest:016x}"));
    lines
}

impl Slot {
    fn bind(&mut self, pool: &Pool, value: &Value, path: &str) -> Result<Block> {
        let block = match (value, &self.block) {
            (Value::Array(array), _) if !self.takes_arrays => return array.block().cloned(),
            (_, Some(block)) => block.clone(),
            (_, None) => {
                self.block.insert(pool.allocate(self.storage.bytes, || format!("room for `{path}`"))?).clone()
            }
        };
        match value {
            Value::Host(host) => host.write(pool, &block, &self.storage.strides)?,
            Value::Array(array) => {
                let moves = array.form.moves(&array.form.storage.strides, &self.storage.strides);
                pool.executor.copy(array.block()?, &block, &moves)?;
            }
        }
        Ok(block)
    }
}

impl Returned {
    fn new(node: &Node, layout: Layout, mesh: &Mesh) -> Self {
        let storage = Storage::new(node.dtype, &node.shape, &layout, mesh);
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

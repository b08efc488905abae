//! Describes a plan for people: where its tensors lie, what each collective costs and beat, and what is amiss.

use std::collections::HashSet;

use shardstep_sharding::{Cargo, Cost, Expr, Layout, Life, Move, Role, RunnerUp, SECOND, Step, Transfer};

use super::{Plan, Target, Task};
use crate::{
    compile::local::volume,
    explain::{self, Collective, Memory, Report, Rival, Tensor, bytes_text},
    graph::{AttentionPart, MapOp, Node, Op},
};

/// A tensor of this size that every rank holds whole is worth a warning.
const LARGE_BYTES: usize = 64 << 20;

pub(super) fn seconds(cost: Cost) -> f64 {
    cost as f64 / SECOND as f64
}

impl Plan {
    pub(in crate::compile) fn report(&self, memories: &[Memory]) -> Report {
        let (graph, request) = (&self.request.graph, &self.request);
        let axes =
            request.whole_mesh().names().iter().zip(request.whole_mesh().sizes()).zip(&request.costs.links);
        let axes = axes.map(|((name, &size), link)| explain::Axis {
            name: name.clone(),
            size,
            latency_seconds: seconds(link.latency),
            bytes_per_second: 1.0 / seconds(link.byte),
        });
        let sizes = graph.symbols.iter().zip(&self.sizes).map(|(symbol, &priced_at)| explain::Size {
            name: symbol.name.clone(),
            min: symbol.min,
            max: symbol.range().end(),
            hint: symbol.hint,
            priced_at,
        });
        let inputs =
            graph.inputs.iter().zip(&self.inputs).enumerate().map(|(input, ((node, path), layout))| Tensor {
                planned: request.is_open[input],
                ..self.tensor(path.clone(), &graph.nodes[*node], layout)
            });
        let outputs =
            graph.outputs.iter().zip(&self.outputs).enumerate().map(|(position, (output, layout))| Tensor {
                updates: output.updates.map(|input| graph.inputs[input].1.clone()),
                planned: output.updates.is_none(),
                ..self.tensor(position.to_string(), &graph.nodes[output.node], layout)
            });
        let pipeline = self.pipeline(memories);
        Report {
            mesh: axes.collect(),
            sizes: sizes.collect(),
            inputs: inputs.collect(),
            collectives: self.tasks.iter().flat_map(|task| self.collectives(task)).collect(),
            outputs: outputs.collect(),
            seconds: pipeline.as_ref().map_or(seconds(self.cost), |pipeline| pipeline.seconds),
            memory: memories.iter().copied().max_by_key(|memory| memory.total).unwrap_or_default(),
            pipeline,
            warnings: self.warnings(),
        }
    }

    fn size(&self, size: &Expr) -> String {
        self.request.graph.show(size)
    }

    fn value(&self, size: &Expr) -> i128 {
        size.eval(&|var| if var.role == Role::Size { self.sizes[var.id] as i64 } else { 0 }).into()
    }

    fn type_of(&self, node: &Node) -> String {
        format!(
            "{}[{}]",
            node.dtype,
            node.shape.iter().map(|size| self.size(size)).collect::<Vec<_>>().join(", ")
        )
    }

    fn tensor(&self, name: String, node: &Node, layout: &Layout) -> Tensor {
        let mesh = self.request.whole_mesh();
        let names = |dim| layout.axes(dim).map(|axis| mesh.names()[axis].clone()).collect();
        Tensor {
            name,
            dtype: node.dtype.to_string(),
            shape: node.shape.iter().map(|size| self.size(size)).collect(),
            placement: layout.describe(mesh),
            splits: (0..node.shape.len()).map(names).collect(),
            shard_bytes: volume(&layout.largest_shape(&node.shape, mesh)).saturating_mul(node.dtype.bytes()),
            planned: false,
            updates: None,
        }
    }

    /// The collectives that bring a task its operands, and the exchange within it.
    fn collectives(&self, task: &Task) -> Vec<Collective> {
        let mut all = Vec::new();
        for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
            let steps = reshard.steps.iter().filter(|step| step.travels());
            all.extend(steps.map(|step| self.reshard(step, &self.tasks[operand], task, &reshard.runner_up)));
        }
        if let Some(transfer) = &task.choice.transfer {
            let (operand, from) = (self.node(&self.tasks[task.operands[0]]), task.choice.operands[0].to());
            let step = Step {
                action: Move::Exchange,
                axes: transfer.axes[..].into(),
                from: from.clone(),
                to: task.choice.layout.clone(),
            };
            all.push(self.exchange(
                transfer,
                self.collective(&step, operand, task, &task.choice.runner_up),
                operand,
            ));
        }
        all.extend(self.own_collective(task));
        all
    }

    /// The sends of a hop, or those of a whole round of a ring.
    fn own_collective(&self, task: &Task) -> Option<Collective> {
        let (node, mesh) = (self.node(task), self.request.whole_mesh());
        let shard = |at: usize| {
            let operand = self.node(&self.tasks[task.operands[at]]);
            let shape = task.choice.operands[at].to().largest_shape(&operand.shape, mesh);
            shape.iter().product::<Expr>() * operand.dtype.bytes()
        };
        let layout = &task.choice.layout;
        let (kind, axis, [from, to], bytes, times) = match (task.target, &node.op) {
            (Target::Node(_), &Op::Hop { from, to }) => {
                let stages = self.request.stages.as_ref()?;
                let ends = [Some(from), to].map(|stage| stages.confine(layout.clone(), stage));
                ("send", stages.axis, ends, shard(0), to.map_or(stages.count() - 1, |_| 1))
            }
            (Target::Node(_), Op::Ring(ring)) => {
                let rounds = match ring.attention.part {
                    AttentionPart::Output => 1,
                    AttentionPart::OfKeys => 2,
                    _ => return None,
                };
                let ends = [layout.clone(), layout.clone()];
                ("ring", ring.axis, ends, shard(1) + shard(2), rounds * (mesh.sizes()[ring.axis] - 1))
            }
            _ => return None,
        };
        let (step, once) =
            (Step { action: Move::Exchange, axes: [axis][..].into(), from, to }, self.value(&bytes) as u128);
        Some(Collective {
            kind,
            bytes: self.size(&(bytes * times)),
            moved_bytes: once * times as u128,
            seconds: seconds(self.request.costs.collective(&[axis], once)) * times as f64,
            ..self.collective(&step, node, task, &None)
        })
    }

    /// The description of `step`, which moves `operand` for the sake of `user`.
    fn reshard(&self, step: &Step, operand: &Task, user: &Task, runner_up: &Option<RunnerUp>) -> Collective {
        let reduces = matches!(step.action, Move::AllReduce(_) | Move::ReduceScatter(..));
        let cause = if reduces { self.start_of_reduction(operand) } else { user };
        let node = self.node(operand);
        let collective = self.collective(step, node, cause, runner_up);
        if step.action == Move::Exchange {
            return self.exchange(&Transfer::between(&step.from, &step.to, &node.shape), collective, node);
        }
        let shape: Vec<_> = node.shape.iter().map(|size| self.value(size)).collect();
        let cargo = self.cargo(node, &shape);
        Collective {
            bytes: self.size(&(step.elements(&node.shape, self.request.whole_mesh()) * node.dtype.bytes())),
            moved_bytes: cargo.bytes(step),
            seconds: seconds(cargo.cost(std::slice::from_ref(step))),
            ..collective
        }
    }

    fn cargo<'c>(&'c self, node: &Node, shape: &'c [i128]) -> Cargo<'c> {
        Cargo {
            shape,
            element_bytes: node.dtype.bytes(),
            mesh: self.request.whole_mesh(),
            costs: &self.request.costs,
        }
    }

    /// `collective`, with the bytes of the busiest sender of `transfer`.
    fn exchange(&self, transfer: &Transfer, collective: Collective, node: &Node) -> Collective {
        let (mesh, priced) = (self.request.whole_mesh(), transfer.evaluate(&|size| self.value(size)));
        let sender = priced.traffic(mesh).sender;
        let receivers = transfer.partners(sender, mesh).into_iter();
        let pieces =
            receivers.filter_map(|(_, receiver)| transfer.piece(&mesh.coords(sender), &receiver, mesh));
        let elements: Expr = pieces.map(|runs| runs.into_iter().map(|run| run.len).product::<Expr>()).sum();
        let moved_bytes = self.cargo(node, &[]).transfer_bytes(&priced);
        Collective {
            bytes: self.size(&(elements * node.dtype.bytes())),
            moved_bytes,
            seconds: seconds(self.request.costs.exchange(&transfer.axes, moved_bytes)),
            ..collective
        }
    }

    /// All about a collective but its size.
    fn collective(
        &self,
        step: &Step,
        moved: &Node,
        cause: &Task,
        runner_up: &Option<RunnerUp>,
    ) -> Collective {
        let (mesh, source) = (self.request.whole_mesh(), &self.node(cause).source);
        Collective {
            kind: step.collective().unwrap_or_default(),
            axes: step.axes.iter().map(|&axis| mesh.names()[axis].clone()).collect(),
            tensor: self.type_of(moved),
            from: step.from.describe(mesh),
            to: step.to.describe(mesh),
            source: source.line.to_string(),
            scope: source.scope.to_string(),
            moves_input: self.input_behind(moved).map(str::to_owned),
            runner_up: runner_up.as_ref().map(|rival| self.rival(rival)),
            ..Collective::default()
        }
    }

    fn rival(&self, RunnerUp { value, operands, result, extra }: &RunnerUp) -> Rival {
        let (mesh, node) = (self.request.whole_mesh(), self.node(&self.tasks[*value]));
        Rival {
            source: match node.op {
                Op::Input(input) => format!("input {}", self.request.graph.inputs[input].1),
                _ => node.source.line.to_string(),
            },
            operands: operands.iter().map(|layout| layout.describe(mesh)).collect(),
            result: result.describe(mesh),
            extra_seconds: seconds(*extra),
        }
    }

    /// The latest op that left a reduction pending in `task`, other than by passing one on.
    fn start_of_reduction<'t>(&'t self, mut task: &'t Task) -> &'t Task {
        loop {
            let mut operands = task.operands.iter().zip(&task.choice.operands);
            match operands.rfind(|(_, reshard)| reshard.steps.is_empty() && reshard.from.pending().is_some())
            {
                Some((&operand, _)) if !matches!(self.node(&self.tasks[operand]).op, Op::Input(_)) => {
                    task = &self.tasks[operand]
                }
                _ => return task,
            }
        }
    }

    /// The path of the input that `node` is, or is a view, a cast or an update of.
    fn input_behind<'t>(&'t self, mut node: &'t Node) -> Option<&'t str> {
        let graph = &self.request.graph;
        loop {
            match node.op {
                Op::Input(input) => return Some(&graph.inputs[input].1),
                Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => {}
                Op::Like | Op::Hop { .. } | Op::Update { .. } | Op::Map(MapOp::Cast) => {}
                _ => return None,
            }
            node = &graph.nodes[node.inputs[0]];
        }
    }

    /// A line for each input, and each source line, whose large tensor is whole on every rank.
    fn warnings(&self) -> Vec<String> {
        let mesh = &self.request.mesh;
        let (mut warnings, mut seen) = (Vec::new(), HashSet::new());
        let mut note = |node: &Node, layout: &Layout, what: &dyn Fn() -> String| {
            let elements = node.shape.iter().map(|size| self.value(size) as usize);
            let bytes = elements.fold(node.dtype.bytes(), usize::saturating_mul);
            if bytes >= LARGE_BYTES && mesh.ranks() > 1 && layout.is_replicated(mesh) && seen.insert(what()) {
                let (what, tensor, bytes) = (what(), self.type_of(node), bytes_text(bytes as u128));
                warnings.push(format!(
                    "{what}, {tensor} of {bytes}, is replicated on all {} ranks",
                    mesh.ranks()
                ));
            }
        };
        let is_local = super::locality::find(&self.request.graph).unwrap_or_default();
        for task in &self.tasks {
            let (node, line) = (self.node(task), self.node(task).source.line);
            for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
                if reshard.steps.iter().any(Step::travels) {
                    note(self.node(&self.tasks[operand]), reshard.to(), &|| format!("an operand at {line}"));
                }
            }
            match (task.target, &node.op) {
                (Target::Node(_), Op::Input(input)) => {
                    note(node, &task.choice.layout, &|| {
                        format!("the input {}", self.request.graph.inputs[*input].1)
                    });
                }
                (Target::Node(id), _) if task.life != Life::None && !is_local[id] => {
                    note(node, &task.choice.layout, &|| format!("the tensor made at {line}"));
                }
                _ => {}
            }
        }
        warnings
    }
}

//! Describes a plan's collectives: what each moves and costs, which line causes it, and the choice that it beat.

use shardstep_sharding::{Cargo, Expr, Flow, Move, ReshardStep, RunnerUp, Transfer, sorting_network};

use crate::{
    cost::machine::seconds,
    explain::{CollectiveRow, Rival},
    ir::graph::{Node, op::Op, scalar::MapOp},
    passes::shard::plan::{Goal, ShardingPlan, Task},
};

impl ShardingPlan {
    /// The collectives that bring a task its operands, and the exchange within it.
    pub(super) fn collectives(&self, task: &Task) -> Vec<CollectiveRow> {
        let mut all = Vec::new();
        for (&operand, reshard) in task.operands.iter().zip(&task.choice.operands) {
            let steps = reshard.steps.iter().filter(|step| step.travels());
            all.extend(steps.map(|step| self.reshard(step, &self.tasks[operand], task, &reshard.runner_up)));
        }
        if let Some(transfer) = &task.choice.transfer {
            let (operand, from) = (self.node(&self.tasks[task.operands[0]]), task.choice.operands[0].to());
            let step = ReshardStep {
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
        all.extend(self.own_collective(task).or_else(|| self.route(task)));
        for collective in &mut all {
            collective.moved_bytes *= collective.times;
            collective.seconds *= collective.times as f64;
        }
        all
    }

    /// The sends between two stages, those of a whole round of a ring, or the swaps of a sort.
    fn own_collective(&self, task: &Task) -> Option<CollectiveRow> {
        let (node, mesh) = (self.node(task), self.module.whole_mesh());
        let operand = |at: usize| self.node(&self.tasks[task.operands[at]]);
        let shard = |at: usize| {
            let shape = task.choice.operands[at].to().largest_shape(&operand(at).shape, mesh);
            shape.iter().product::<Expr>() * operand(at).dtype.bytes()
        };
        let (kind, moved, axes, [from, to], bytes, times) = match (task.target, &node.op) {
            (Goal::Node(_), &Op::SendRecv { from, to }) => {
                let stages = self.module.stages.as_ref()?;
                let ends = [Some(from), to].map(|stage| stages.confine(task.choice.layout.clone(), stage));
                ("send", node, vec![stages.axis], ends, shard(0), to.map_or(stages.count() - 1, |_| 1))
            }
            (Goal::Node(_), Op::Ring(ring)) => {
                // The keys and values go round, and in the backward op so do dK and dV.
                let times = (1 + usize::from(ring.attention.is_backward)) * (mesh.sizes()[ring.axis] - 1);
                let ends = [0; 2].map(|_| task.choice.operands[1].to().clone());
                ("ring", operand(1), vec![ring.axis], ends, shard(1) + shard(2), times)
            }
            (Goal::Node(_), Op::Sort) => {
                let axes = Vec::from_iter(task.choice.layout.axes(node.shape.len() - 2));
                let times = Some(sorting_network(mesh.group_size(&axes)).len()).filter(|&times| times > 0)?;
                ("exchange", node, axes, [0; 2].map(|_| task.choice.layout.clone()), shard(0), times)
            }
            _ => return None,
        };
        let (step, once) = (
            ReshardStep { action: Move::Exchange, axes: axes[..].into(), from, to },
            bytes.on_first_rank(&self.sizes) as u128,
        );
        Some(CollectiveRow {
            kind,
            bytes: self.module.graph.show(&(bytes * times)),
            moved_bytes: once * times as u128,
            seconds: seconds(self.module.target.costs.collective(&axes, Flow::Direct, once)) * times as f64,
            ..self.collective(&step, moved, task, &None)
        })
    }

    /// An all-to-all with counts. Its moved bytes are those of the rows that are usually live.
    fn route(&self, task: &Task) -> Option<CollectiveRow> {
        let (node, target) = (self.node(task), &self.module.target);
        let (Goal::Node(_), &Op::Route { axis, usual }) = (task.target, &node.op) else { return None };
        let (ranks, layout) = (self.module.mesh.sizes()[axis], &task.choice.layout);
        let bytes = node.shape.iter().product::<Expr>() * node.dtype.bytes();
        let sent = (bytes.on_first_rank(&self.sizes) as usize / ranks * (ranks - 1)) as f64;
        let action = Move::AllToAll { join: 0, cut: 0 };
        let step = ReshardStep { action, axes: [axis][..].into(), from: layout.clone(), to: layout.clone() };
        Some(CollectiveRow {
            bytes: self.module.graph.show(&bytes),
            moved_bytes: (sent * usual.fraction()) as u128,
            seconds: seconds(target.costs.collective(
                &[axis],
                Flow::AllToAll(ranks),
                (sent * target.carried(usual)) as u128,
            )),
            ..self.collective(&step, node, task, &None)
        })
    }

    /// The description of `step`, which moves `operand` for the sake of `user`.
    fn reshard(
        &self,
        step: &ReshardStep,
        operand: &Task,
        user: &Task,
        runner_up: &Option<RunnerUp>,
    ) -> CollectiveRow {
        let reduces = matches!(step.action, Move::AllReduce(_) | Move::ReduceScatter(..));
        let cause = if reduces { self.start_of_reduction(operand) } else { user };
        let node = self.node(operand);
        let times = self.trips(node.source.within);
        let collective = CollectiveRow { times, ..self.collective(step, node, cause, runner_up) };
        if step.action == Move::Exchange {
            return self.exchange(&Transfer::between(&step.from, &step.to, &node.shape), collective, node);
        }
        let shape: Vec<_> = node.shape.iter().map(|size| size.on_first_rank(&self.sizes)).collect();
        let cargo = self.cargo(node, &shape);
        CollectiveRow {
            bytes: self
                .module
                .graph
                .show(&(step.elements(&node.shape, self.module.whole_mesh()) * node.dtype.bytes())),
            moved_bytes: cargo.bytes(step),
            seconds: seconds(cargo.cost(std::slice::from_ref(step))),
            ..collective
        }
    }

    fn cargo<'c>(&'c self, node: &Node, shape: &'c [i128]) -> Cargo<'c> {
        Cargo {
            shape,
            element_bytes: node.dtype.bytes(),
            mesh: self.module.whole_mesh(),
            costs: &self.module.target.costs,
        }
    }

    /// `collective`, with the bytes of the busiest sender of `transfer`.
    fn exchange(&self, transfer: &Transfer, collective: CollectiveRow, node: &Node) -> CollectiveRow {
        let (mesh, priced) =
            (self.module.whole_mesh(), transfer.evaluate(&|size| size.on_first_rank(&self.sizes)));
        let sender = priced.traffic(mesh).sender;
        let receivers = transfer.partners(sender, mesh).into_iter();
        let pieces =
            receivers.flat_map(|(_, receiver)| transfer.pieces(&mesh.coords(sender), &receiver, mesh));
        let elements: Expr =
            pieces.map(|piece| piece.runs.into_iter().map(|run| run.len).product::<Expr>()).sum();
        let moved_bytes = self.cargo(node, &[]).transfer_bytes(&priced);
        CollectiveRow {
            bytes: self.module.graph.show(&(elements * node.dtype.bytes())),
            moved_bytes,
            seconds: seconds(self.module.target.costs.exchange(&transfer.axes, moved_bytes)),
            ..collective
        }
    }

    /// All about a collective but its size.
    fn collective(
        &self,
        step: &ReshardStep,
        moved: &Node,
        cause: &Task,
        runner_up: &Option<RunnerUp>,
    ) -> CollectiveRow {
        let (mesh, source) = (self.module.whole_mesh(), &self.node(cause).source);
        CollectiveRow {
            kind: step.collective().unwrap_or_default(),
            axes: step.axes.iter().map(|&axis| mesh.names()[axis].clone()).collect(),
            tensor: self.type_of(moved),
            times: self.trips(source.within),
            from: step.from.describe(mesh),
            to: step.to.describe(mesh),
            source: source.line.to_string(),
            scope: source.scope.to_string(),
            moves_input: self.input_behind(moved).map(str::to_owned),
            runner_up: runner_up.as_ref().map(|rival| self.rival(rival)),
            ..CollectiveRow::default()
        }
    }

    fn rival(&self, RunnerUp { value, operands, result, extra }: &RunnerUp) -> Rival {
        let (mesh, node) = (self.module.whole_mesh(), self.node(&self.tasks[*value]));
        Rival {
            source: match node.op {
                Op::Input(input) => format!("input {}", self.module.graph.inputs[input].1),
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
            match operands.rfind(|(_, reshard)| reshard.steps.is_empty() && reshard.from.partial().is_some())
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
        let graph = &self.module.graph;
        loop {
            match node.op {
                Op::Input(input) => return Some(&graph.inputs[input].1),
                Op::Arrange(_) | Op::Reshape | Op::Slice { .. } | Op::Place { .. } => {}
                Op::Like | Op::SendRecv { .. } | Op::Update { .. } | Op::Map(MapOp::Cast) => {}
                _ => return None,
            }
            node = &graph.nodes[node.inputs[0]];
        }
    }
}

//! Global and local graphs as text, with a line for each node.

use std::fmt::{self, Debug, Display, Formatter};

use super::{dag::Dag, provenance::Phase, results::Arity, size::show};

pub(super) fn list<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

/// A node is a line such as `%2: f32[n, 8] = Map(Add) %0, %1`. With `{:#}`, its op and source line follow.
impl<O: Debug + Arity> Display for Dag<O> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut phase = Phase::FIRST;
        for (id, node) in self.nodes.iter().enumerate() {
            if std::mem::replace(&mut phase, node.source.phase) != phase {
                writeln!(f, "{:?} {}:", phase.direction, phase.micro_batch)?;
            }
            write!(f, "%{id}")?;
            if !node.op.is_producer() {
                write!(
                    f,
                    ": {}[{}]",
                    node.dtype,
                    list(node.shape.iter().map(|size| show(size, &self.symbols)))
                )?;
            }
            write!(f, " = {:?}", node.op)?;
            if !node.inputs.is_empty() {
                write!(f, " {}", list(node.inputs.iter().map(|input| format!("%{input}"))))?;
            }
            if let Some(within) = node.source.within {
                write!(f, " in loop {within}")?;
            }
            if f.alternate() {
                write!(f, "  # {}{}", node.source, node.source.in_scope())?;
            }
            writeln!(f)?;
        }
        self.outputs.iter().try_for_each(|output| match output.updates {
            Some(input) => writeln!(f, "update `{}` to %{}", self.inputs[input].1, output.node),
            None => writeln!(f, "return %{}", output.node),
        })
    }
}

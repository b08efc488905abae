//! Ranks arranged along named axes.

use std::fmt;

use crate::{Expr, Role, Var};

/// Far more ranks than any cluster has, and few enough that products of coordinates cannot overflow.
const MOST_RANKS: usize = 1 << 24;

/// Why a mesh cannot be made, or lacks what was asked of it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the mesh `{mesh}` {problem}")]
pub struct MeshError {
    mesh: String,
    problem: String,
}

/// A grid of ranks, numbered in row-major order. The default has no axes and one rank.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mesh {
    names: Vec<String>,
    sizes: Vec<usize>,
    ragged: Vec<Ragged>,
}

/// An extent that an axis cuts into a count of its own for each coordinate, and not into equal chunks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Ragged {
    /// What is cut. A part of it, which an outer axis has cut, has equal chunks again.
    pub extent: Expr,
    /// The axis.
    pub axis: usize,
    /// They add up to the extent.
    pub counts: Vec<Expr>,
}

impl Mesh {
    /// Reads text such as `fsdp=*,tp=8`. With `ranks`, the mesh must have that many, and `*` takes those
    /// that the other axes leave. Without, `*` is 1.
    pub fn parse(text: &str, ranks: Option<usize>) -> Result<Mesh, MeshError> {
        Mesh::read(text, ranks).map_err(|problem| MeshError { mesh: text.into(), problem })
    }

    fn read(text: &str, ranks: Option<usize>) -> Result<Mesh, String> {
        let (mut mesh, mut rest) = (Mesh::default(), None);
        for entry in text.split(',') {
            let (name, size) = read_axis(entry.trim())?;
            if mesh.names.iter().any(|other| other == name) {
                return Err(format!("names the axis `{name}` twice"));
            }
            if size.is_none() && rest.replace(mesh.sizes.len()).is_some() {
                return Err("has more than one `*`".into());
            }
            mesh.names.push(name.into());
            mesh.sizes.push(size.unwrap_or(1));
        }
        let stated = mesh.ranks();
        let ranks = ranks.unwrap_or(stated);
        if stated.max(ranks) > MOST_RANKS {
            return Err(format!("has more than {MOST_RANKS} ranks"));
        }
        match rest {
            Some(axis) if ranks > 0 && ranks.is_multiple_of(stated) => mesh.sizes[axis] = ranks / stated,
            Some(_) => return Err(format!("needs a multiple of {stated} ranks, but the job has {ranks}")),
            None if ranks == stated => {}
            None => return Err(format!("needs a rank count of {stated}, but the job has {ranks}")),
        }
        Ok(mesh)
    }

    /// This mesh, with one more ragged cut.
    #[must_use]
    pub fn with_ragged(mut self, ragged: Ragged) -> Mesh {
        self.ragged.push(ragged);
        self
    }

    /// The sub-mesh at one coordinate of `axis`. It keeps that axis, with a size of 1.
    #[must_use]
    pub fn without(&self, axis: usize) -> Mesh {
        let mut mesh = self.clone();
        mesh.sizes[axis] = 1;
        mesh
    }

    /// How `extent` is cut, if an axis cuts it raggedly.
    pub fn ragged(&self, extent: &Expr) -> Option<&Ragged> {
        self.ragged.iter().find(|ragged| ragged.extent == *extent)
    }

    /// The counts into which `axis` cuts `extent`, unless they are equal chunks.
    pub fn counts(&self, extent: &Expr, axis: usize) -> Option<&[Expr]> {
        self.ragged(extent).filter(|ragged| ragged.axis == axis).map(|ragged| &ragged.counts[..])
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.sizes.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// The name of each axis.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// The position of the axis with this name.
    pub fn axis(&self, name: &str) -> Result<usize, MeshError> {
        let missing = || MeshError { mesh: self.to_string(), problem: format!("has no axis `{name}`") };
        self.names.iter().position(|other| other == name).ok_or_else(missing)
    }

    /// The coordinate of `rank` on each axis.
    pub fn coords(&self, rank: usize) -> Vec<usize> {
        (0..self.sizes.len()).map(|axis| rank / self.stride(axis) % self.sizes[axis]).collect()
    }

    /// The rank at `coords`.
    pub fn rank(&self, coords: &[usize]) -> usize {
        coords.iter().zip(&self.sizes).fold(0, |rank, (coord, size)| rank * size + coord)
    }

    /// The ranks whose coordinates differ from those of `rank` only on `axes`, in rising order.
    pub fn group(&self, rank: usize, axes: &[usize]) -> Vec<usize> {
        let mut members = vec![0];
        for (axis, coord) in self.coords(rank).into_iter().enumerate() {
            let size = self.sizes[axis];
            let coords = if axes.contains(&axis) { 0..size } else { coord..coord + 1 };
            members =
                members.iter().flat_map(|outer| coords.clone().map(move |c| outer * size + c)).collect();
        }
        members
    }

    /// How many ranks a group along `axes` has.
    pub fn group_size(&self, axes: &[usize]) -> usize {
        axes.iter().map(|&axis| self.sizes[axis]).product()
    }

    /// A rank's coordinate on `axis`, as a variable.
    pub fn coord(&self, axis: usize) -> Expr {
        Var::below(Role::Coord, axis, self.sizes[axis]).into()
    }

    /// The names of `axes`, joined by commas.
    pub fn describe(&self, axes: &[usize]) -> String {
        axes.iter().map(|&axis| &*self.names[axis]).collect::<Vec<_>>().join(",")
    }

    /// How far apart the ranks along `axis` are numbered.
    pub fn stride(&self, axis: usize) -> usize {
        self.sizes[axis + 1..].iter().product()
    }
}

/// The name and the size in `name=size`; no size for `*`.
fn read_axis(entry: &str) -> Result<(&str, Option<usize>), String> {
    let Some((name, size)) = entry.split_once('=').map(|(name, size)| (name.trim(), size.trim())) else {
        return Err(format!("has `{entry}` where it needs a name and a size, such as `tp=2`"));
    };
    if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || c == '_' || c == '-') {
        return Err(format!("has an axis named `{name}`; a name is made of letters, digits, `_` and `-`"));
    }
    match size.parse() {
        Ok(size) if size > 0 => Ok((name, Some(size))),
        _ if size == "*" => Ok((name, None)),
        _ => Err(format!("gives the axis `{name}` the size `{size}`; a size is a positive integer or `*`")),
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = self.names.iter().zip(&self.sizes).map(|(name, size)| format!("{name}={size}"));
        f.write_str(&axes.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::Mesh;

    #[test]
    fn a_star_takes_the_remaining_ranks() {
        assert_eq!(Mesh::parse("fsdp=*, tp = 8", Some(32)).unwrap().to_string(), "fsdp=4,tp=8");
        assert_eq!(Mesh::parse("fsdp=*,tp=8", None).unwrap().sizes(), [1, 8]);
    }

    #[test]
    fn the_last_axis_joins_neighbours() {
        let mesh = Mesh::parse("a=2,b=3,c=2", None).unwrap();
        assert_eq!(mesh.coords(9), [1, 1, 1]);
        assert_eq!(mesh.group(9, &[]), [9]);
        assert_eq!(mesh.group(9, &[1]), [7, 9, 11]);
        assert_eq!(mesh.group(9, &[2, 0]), [2, 3, 8, 9]);
    }

    #[test]
    fn errors_name_the_cause() {
        for (text, ranks, cause) in [
            ("", None, "needs a name and a size"),
            ("tp=2,", None, "needs a name and a size"),
            ("=2", None, "an axis named ``"),
            ("tp=0", None, "the size `0`"),
            ("tp=-1", None, "the size `-1`"),
            ("tp=2,tp=2", None, "`tp` twice"),
            ("a=*,b=*", Some(4), "more than one `*`"),
            ("a=4294967296,b=4294967296", None, "more than 16777216 ranks"),
            ("dp=2,tp=2", Some(3), "needs a rank count of 4, but the job has 3"),
            ("dp=*,tp=2", Some(3), "needs a multiple of 2 ranks, but the job has 3"),
            ("dp=*", Some(0), "the job has 0"),
        ] {
            let message = Mesh::parse(text, ranks).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
        let missing = Mesh::parse("dp=2", None).unwrap().axis("tp").unwrap_err();
        assert_eq!(missing.to_string(), "the mesh `dp=2` has no axis `tp`");
    }
}

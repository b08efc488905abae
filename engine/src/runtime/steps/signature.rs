//! What one variant of a step takes, and how a call's arguments give its unbacked sizes.

use shardstep_sharding::{Crossover, Expr, Layout, Mesh};

use super::op_info::OpInfo;
use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::size::{Size, Symbol},
    passes::options::Options,
    pattern,
    runtime::{
        arrays::form,
        trees::{
            argument::{Argument, Passing, TensorArgument},
            walker::{Structure, Walker},
        },
    },
};

/// What the user has said about a step's parameters.
#[derive(Default)]
pub(super) struct Declared {
    pub names: Vec<String>,
    /// A pattern, a dimension and its size.
    pub varied: Vec<(String, usize, Size)>,
    /// A pattern over `Dim` parameters, and their size.
    pub sized: Vec<(String, Size)>,
    pub options: Options,
    /// Which ops may be captured, if not all.
    pub capture_if: Option<CapturePredicate>,
    pub most_variants: usize,
}

pub(super) type CapturePredicate = Box<dyn Fn(&OpInfo) -> bool>;

/// A dimension of an input.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Extent {
    Fixed(usize),
    /// The symbol at this position.
    Varied(usize),
}

/// A tensor that a variant takes.
#[derive(Clone, Hash)]
pub(super) struct Input {
    pub path: String,
    pub access: Passing,
    pub dtype: DType,
    pub layout: Layout,
    /// Whether the planner may split it further.
    pub is_open: bool,
    /// Whether it is an array without data.
    pub is_empty: bool,
    extents: Vec<Extent>,
}

impl Input {
    pub fn is_varied(&self) -> bool {
        self.extents.iter().any(|extent| matches!(extent, Extent::Varied(_)))
    }

    fn accepts(&self, tensor: &TensorArgument) -> bool {
        let fits =
            |(extent, &size): (&Extent, &usize)| !matches!(*extent, Extent::Fixed(fixed) if fixed != size);
        let shape = tensor.shape();
        tensor.dtype() == self.dtype
            && tensor.layout().map_or(self.layout.placements().is_empty(), |layout| *layout == self.layout)
            && shape.len() == self.extents.len()
            && self.extents.iter().zip(shape).all(fits)
    }
}

/// A call's arguments: its tensors and its `Dim`s, each in the order of the walk.
pub(super) struct Arguments<'a> {
    pub tensors: Vec<(Passing, TensorArgument<'a>)>,
    dims: Vec<usize>,
    structure: Structure,
    plain: Vec<String>,
    tensor_paths: Vec<String>,
    dim_paths: Vec<String>,
}

impl<'a> From<Walker<Argument<'a>>> for Arguments<'a> {
    fn from(walker: Walker<Argument<'a>>) -> Self {
        let Walker { leaves, structure, paths, plain, .. } = walker;
        let (tensors, mut paths) = (Vec::with_capacity(leaves.len()), paths.into_iter());
        let mut all =
            Arguments { tensors, dims: vec![], structure, plain, tensor_paths: vec![], dim_paths: vec![] };
        for leaf in leaves {
            match leaf {
                Argument::Tensor(access, value) => {
                    all.tensors.push((access, value));
                    all.tensor_paths.extend(paths.next());
                }
                Argument::Dim(value) => {
                    all.dims.push(value);
                    all.dim_paths.extend(paths.next());
                }
            }
        }
        all
    }
}

/// Everything about a call that a compiled program depends on.
#[derive(Clone, Hash)]
pub(super) struct Signature {
    structure: Structure,
    /// The structure in words.
    plain: Vec<String>,
    pub inputs: Vec<Input>,
    /// The path and the symbol of each `Dim`.
    pub dims: Vec<(String, usize)>,
    pub symbols: Vec<Symbol>,
}

impl Signature {
    /// The signature of `arguments`, which were walked with their paths.
    pub fn new(arguments: &Arguments, declared: &Declared) -> Result<Self> {
        let input = |((access, value), path): (&(Passing, TensorArgument), &String)| Input {
            path: path.clone(),
            access: *access,
            dtype: value.dtype(),
            layout: value.layout().cloned().unwrap_or_default(),
            is_open: matches!(value, TensorArgument::Array(array) if array.is_unplaced),
            is_empty: matches!(value, TensorArgument::Array(array) if array.block.is_none()),
            extents: value.shape().iter().map(|&size| Extent::Fixed(size)).collect(),
        };
        let inputs = arguments.tensors.iter().zip(&arguments.tensor_paths).map(input).collect();
        let (structure, plain) = (arguments.structure.clone(), arguments.plain.clone());
        let mut signature = Signature { structure, plain, inputs, dims: Vec::new(), symbols: Vec::new() };
        for (pattern, dim, size) in &declared.varied {
            for input in pattern::select(pattern, &arguments.tensor_paths)? {
                signature.vary(input, *dim, size)?;
            }
        }
        let mut sizes = vec![None; arguments.dims.len()];
        for (pattern, size) in &declared.sized {
            for dim in pattern::select(pattern, &arguments.dim_paths)? {
                if sizes[dim].replace(size).is_some_and(|other| other != size) {
                    return Err(Error::new(format!("`{}` is given two sizes", arguments.dim_paths[dim])));
                }
            }
        }
        for (path, size) in arguments.dim_paths.iter().zip(sizes) {
            let symbol = signature.symbol(size.unwrap_or(&Size::new(path, ..)))?;
            signature.dims.push((path.clone(), symbol));
        }
        Ok(signature)
    }

    fn vary(&mut self, input: usize, dim: usize, size: &Size) -> Result {
        let varied = Extent::Varied(self.symbol(size)?);
        let Input { path, extents, .. } = &mut self.inputs[input];
        let why = match extents.get(dim) {
            None => format!("it has {} dimensions", extents.len()),
            Some(extent @ Extent::Varied(_)) if *extent != varied => "it is given two sizes".into(),
            Some(_) => {
                extents[dim] = varied;
                return Ok(());
            }
        };
        Err(Error::new(format!("cannot vary dimension {dim} of `{path}`: {why}")))
    }

    fn symbol(&mut self, Size(symbol): &Size) -> Result<usize> {
        match self.symbols.iter().position(|other| other.name == symbol.name) {
            Some(id) if self.symbols[id] == *symbol => Ok(id),
            Some(_) => {
                Err(Error::new(format!("two sizes are named `{}`, with other ranges or hints", symbol.name)))
            }
            None => {
                symbol.check()?;
                self.symbols.push(symbol.clone());
                Ok(self.symbols.len() - 1)
            }
        }
    }

    /// Fails unless each dimension that varies has a bound, as running needs.
    pub fn require_bounds(&self) -> Result {
        for Input { path, extents, .. } in &self.inputs {
            for (dim, extent) in extents.iter().enumerate() {
                if let Extent::Varied(id) = *extent
                    && let Symbol { name, max: None, .. } = &self.symbols[id]
                {
                    return Err(Error::new(format!(
                        "cannot vary dimension {dim} of `{path}`: the range of `{name}` needs an end"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Gives each dimension that varies without a bound the one that planning assumes.
    pub fn assume_bounds(&mut self) {
        for extent in self.inputs.iter().flat_map(|input| &input.extents) {
            if let Extent::Varied(id) = *extent {
                self.symbols[id].max = Some(self.symbols[id].range().end());
            }
        }
    }

    /// The signatures for the values of a size below a crossover, and for the others.
    pub fn divided(&self, Crossover { size, at }: Crossover) -> [Signature; 2] {
        let Symbol { min, max, hint, .. } = self.symbols[size];
        [(min, Some(at - 1)), (at, max)].map(|(min, max)| {
            let mut part = self.clone();
            let hint = hint.filter(|hint| (min..=max.unwrap_or(usize::MAX)).contains(hint));
            part.symbols[size] = Symbol { min, max, hint, ..self.symbols[size].clone() };
            part
        })
    }

    /// Whether each of `sizes` is in its range.
    pub fn covers(&self, sizes: &[i64]) -> bool {
        self.symbols.iter().zip(sizes).all(|(symbol, &value)| symbol.nearest(value) == value)
    }

    pub fn accepts(&self, arguments: &Arguments) -> bool {
        self.structure == arguments.structure
            && self.inputs.iter().zip(&arguments.tensors).all(|(input, (_, value))| input.accepts(value))
    }

    /// The global shape of `input`, in terms of the symbols.
    pub fn shape(&self, input: &Input) -> Vec<Expr> {
        let expr = |extent: &Extent| match *extent {
            Extent::Fixed(size) => size.into(),
            Extent::Varied(id) => self.symbols[id].expr(id),
        };
        input.extents.iter().map(expr).collect()
    }

    /// The value of each symbol, given arguments that this signature accepts.
    pub fn sizes(&self, arguments: &Arguments) -> Result<Vec<i64>> {
        let mut found = vec![None; self.symbols.len()];
        let mut note = |id: usize, value: usize, path| {
            let symbol @ Symbol { name, min, .. } = &self.symbols[id];
            let max = symbol.greatest();
            let problem = match *found[id].get_or_insert((value, path)) {
                (other, place) if other != value => format!("but {other} in `{place}`"),
                _ if value > max => format!("above its bound of {max}"),
                _ if value < *min => format!("below its minimum of {min}"),
                _ => return Ok(()),
            };
            Err(Error::new(format!("the size `{name}` is {value} in `{path}`, {problem}")))
        };
        for (input, (_, value)) in self.inputs.iter().zip(&arguments.tensors) {
            for (extent, &size) in input.extents.iter().zip(value.shape()) {
                if let Extent::Varied(id) = *extent {
                    note(id, size, &input.path)?;
                }
            }
        }
        self.dims.iter().zip(&arguments.dims).try_for_each(|((path, id), &value)| note(*id, value, path))?;
        Ok(found.into_iter().flatten().map(|(value, _)| value as i64).collect())
    }

    /// Each size with its value, such as `batch = 3`.
    pub fn describe_sizes(&self, sizes: &[i64]) -> Vec<String> {
        self.symbols.iter().zip(sizes).map(|(symbol, value)| format!("{} = {value}", symbol.name)).collect()
    }

    /// The whole signature, a line per part, to show where two ranks differ.
    pub fn describe(&self, mesh: &Mesh) -> Vec<String> {
        let input = |input: &Input| {
            format!(
                "`{}`: {}",
                input.path,
                form::describe(input.dtype, &self.shape(input), &input.layout, mesh)
            )
        };
        let symbols = self.symbols.iter().map(|symbol| format!("{symbol:?}"));
        self.plain.iter().cloned().chain(self.inputs.iter().map(input)).chain(symbols).collect()
    }
}

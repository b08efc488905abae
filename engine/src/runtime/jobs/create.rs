//! Making a tree of arrays from its traced constructor: initialised, loaded, or as shapes only.

use std::{collections::BTreeMap, path::Path, rc::Rc};

use shardstep_sharding::{Expr, Layout};

use crate::{
    dtype::DType,
    error::{Error, Result},
    ir::graph,
    passes::module::Module,
    pattern,
    runtime::{
        arrays::{array::Array, form::Form},
        files::{
            checkpoint::Checkpoint,
            load::{self, Elements, Wanted},
        },
        pools::pool::Pool,
        steps::plan::Plan,
        trees::{
            stored::Stored,
            tree::{self, Data, Tree},
            walker::Walker,
        },
    },
    trace::{
        function::{Traced, trace},
        placement::Placement,
    },
};

/// A tree whose shapes are known, but which has no data yet. [`Job::create`](crate::Job::create) makes one.
///
/// All ranks finish it together. Each makes or reads only its own shards, and any mistake shows then.
#[must_use = "nothing is made until `init`, `load`, `shapes` or `unplaced`"]
pub struct Create<'a, D: Data> {
    pool: Rc<Pool>,
    draft: Result<TracedConstructor<D::Traced>>,
    rename: Box<dyn Fn(&str) -> String + 'a>,
    derived: BTreeMap<String, Elements<'a>>,
    progress: Box<dyn FnMut(u64, u64) + 'a>,
}

/// A traced constructor, and the path and layout of each of its tensors.
struct TracedConstructor<T> {
    tree: T,
    traced: Traced,
    paths: Vec<String>,
    layouts: Vec<Layout>,
}

impl<'a, D: Data> Create<'a, D> {
    pub(super) fn new(pool: Rc<Pool>, constructor: impl FnOnce() -> Result<D::Traced>) -> Self {
        let draft = TracedConstructor::new(constructor, &pool);
        Create {
            pool,
            draft,
            rename: Box::new(str::to_owned),
            derived: BTreeMap::new(),
            progress: Box::new(|_, _| {}),
        }
    }

    /// Splits dimension `dim` of the tensors whose paths match `pattern` over the mesh axis `axis`.
    ///
    /// `*` matches any text, and the pattern must match something. A later split of a dimension cuts within
    /// the earlier ones. A tensor is replicated over the axes that do not split it.
    pub fn shard(mut self, pattern: &str, dim: usize, axis: &str) -> Self {
        self.draft = self.draft.and_then(|draft| {
            let mut leaves = pattern::select(pattern, &draft.paths)?.into_iter();
            leaves.try_fold(draft, |draft, leaf| draft.shard(leaf, dim, axis, &self.pool))
        });
        self
    }

    /// As [`shard`](Create::shard), for the dimension that `choose` gives from each tensor's path, shape and type, if it gives one.
    pub fn shard_by(mut self, axis: &str, choose: impl Fn(&str, &[usize], DType) -> Option<usize>) -> Self {
        self.draft = self.draft.and_then(|draft| {
            (0..draft.paths.len()).try_fold(draft, |draft, leaf| {
                match choose(&draft.paths[leaf], &draft.shape(leaf), draft.node(leaf).dtype) {
                    Some(dim) => draft.shard(leaf, dim, axis, &self.pool),
                    None => Ok(draft),
                }
            })
        });
        self
    }

    /// Places each tensor as `plan` placed it in the step's parameter named `parameter`.
    pub fn follow(mut self, plan: &Plan, parameter: &str) -> Self {
        self.draft = self.draft.and_then(|mut draft| {
            for leaf in 0..draft.paths.len() {
                let path = plan.path(parameter, &draft.paths[leaf]);
                draft.layouts[leaf] = plan.layout(&path, &draft.shape(leaf), &self.pool.mesh)?;
            }
            Ok(draft)
        });
        self
    }

    /// For [`Create::load`], gives the stored name of the tensor at each path. By default it is the path.
    /// A name with `{}` stands for a stored tensor for each position of the first dimension, with that in its place.
    pub fn rename(mut self, stored_name: impl Fn(&str) -> String + 'a) -> Self {
        self.rename = Box::new(stored_name);
        self
    }

    /// For [`Create::load`], has the tensor at `path` take these `elements` instead of a stored tensor. So you can cut, transpose
    /// or repack what [`Checkpoint::bytes`] gives, and no rank holds more than its own shards.
    pub fn derive(mut self, path: impl Into<String>, elements: Elements<'a>) -> Self {
        self.derived.insert(path.into(), elements);
        self
    }

    /// For [`Create::load`], is told now and then how many bytes this rank has loaded, and of how many.
    pub fn progress(mut self, report: impl FnMut(u64, u64) + 'a) -> Self {
        self.progress = Box::new(report);
        self
    }

    /// Runs the constructor. Its random numbers depend on `seed`, and are the same on every mesh.
    pub fn init(self, seed: u64) -> Result<D> {
        let draft = self.draft?;
        Ok(tree::fill(&draft.tree, draft.init(&self.pool, seed)?))
    }

    /// Reads the tensors from anything that [`Checkpoint::open`] takes.
    ///
    /// Floats are converted to the constructor's type. A stored shape may merge consecutive dimensions of
    /// the constructor's. Stored tensors that the tree does not have are ignored. If the files are from a job with this
    /// job's [seed](crate::Job::set_seed), it skips the random numbers which that one had drawn.
    pub fn load(mut self, path: impl AsRef<Path>) -> Result<D> {
        let (draft, pool) = (self.draft?, &self.pool);
        let _span = tracing::info_span!("load", rank = pool.rank()).entered();
        let forms = draft.forms(pool);
        pool.ranks.agree_on_lines("a load", &draft.details(&forms, pool))?;
        let named = draft.paths.iter().zip(forms).map(|(path, form)| Wanted {
            name: (self.rename)(path),
            form,
            derived: self.derived.remove(path),
        });
        let wanted: Vec<_> = named.collect();
        if let Some(path) = self.derived.keys().next() {
            return Err(Error::new(format!("`{path}` is derived, but the tree has no such tensor")));
        }
        let (arrays, random) = pool.ranks.slowly("loading", || {
            let checkpoint = Checkpoint::open(path)?;
            Ok((load::load(pool, &checkpoint, &wanted, &mut self.progress)?, checkpoint.random))
        })?;
        pool.random.update(|own| own.caught_up(random));
        Ok(tree::fill(&draft.tree, arrays))
    }

    /// Arrays that hold no memory. A step can be planned for them, but not run.
    pub fn shapes(self) -> Result<D> {
        self.without_data(false)
    }

    /// As [`Create::shapes`], but a plan decides each mesh axis that no [`shard`](Create::shard) has used.
    /// [`Create::follow`] then makes real arrays that lie as it decided.
    pub fn unplaced(self) -> Result<D> {
        self.without_data(true)
    }

    fn without_data(self, is_unplaced: bool) -> Result<D> {
        let draft = self.draft?;
        let array = |form| {
            let mut array = Array::new(&self.pool, form, None);
            array.is_unplaced = is_unplaced;
            array
        };
        Ok(tree::fill(&draft.tree, draft.forms(&self.pool).into_iter().map(array).collect()))
    }
}

impl Checkpoint {
    /// For a constructor, a tree `T` with the shapes and types that are stored here, so that none has to be typed:
    /// `job.create(|| file.tree::<Mlp>()).load(path)`. Its tensors are zeros until they are loaded.
    ///
    /// A `Vec` gets as many elements as are stored, and an `Option` is `None` if nothing of it is. Any other plain value, an
    /// enum or a map needs a `#[tree(default = ..)]` on its field.
    pub fn tree<T: Tree>(&self) -> Result<T> {
        let entry =
            |name: &str| (name.into(), (self.shape(name).unwrap_or_default().into(), self.dtype(name)));
        let made = T::stored(&mut Stored::new(self.names().map(entry).collect()));
        made.map_err(|cause| Error::new(format!("cannot take a tree from {}: {cause}", self.path.display())))
    }
}

impl<T: Tree> TracedConstructor<T> {
    fn new(constructor: impl FnOnce() -> Result<T>, pool: &Pool) -> Result<Self> {
        let (mut tree, mut walker) = (None, Walker::with_paths());
        let traced = trace(|inputs| {
            inputs.mesh(&pool.mesh);
            tree.insert(constructor()?).tensors(&mut walker);
            Ok(walker.leaves.iter().map(|&tensor| (tensor, None)).collect())
        })?;
        traced.graph.refuse_sizes_from_data("a constructor")?;
        let tree = tree.ok_or_else(|| Error::internal("a constructor did not run"))?;
        Ok(TracedConstructor {
            tree,
            traced,
            layouts: vec![Layout::default(); walker.paths.len()],
            paths: walker.paths,
        })
    }

    fn node(&self, leaf: usize) -> &graph::Node {
        &self.traced.graph.nodes[self.traced.graph.outputs[leaf].node]
    }

    /// A constructor has no unbacked sizes, so each extent is its own bound.
    fn shape(&self, leaf: usize) -> Vec<usize> {
        self.node(leaf).shape.iter().map(Expr::bound).collect()
    }

    fn shard(mut self, leaf: usize, dim: usize, axis: &str, pool: &Pool) -> Result<Self> {
        let (shape, layout, path) = (self.shape(leaf), self.layouts[leaf].clone(), &self.paths[leaf]);
        let layout =
            Placement::new().shard(dim, axis).refine(layout, shape.len(), self.node(leaf).dtype, &pool.mesh);
        self.layouts[leaf] =
            layout.map_err(|cause| Error::new(format!("`{path}`, of shape {shape:?}: {cause}")))?;
        Ok(self)
    }

    fn forms(&self, pool: &Pool) -> Vec<Rc<Form>> {
        let form =
            |leaf| Form::new(self.node(leaf).dtype, self.shape(leaf), self.layouts[leaf].clone(), pool);
        (0..self.paths.len()).map(form).map(Rc::new).collect()
    }

    fn details(&self, forms: &[Rc<Form>], pool: &Pool) -> Vec<String> {
        self.paths
            .iter()
            .zip(forms)
            .map(|(path, form)| format!("`{path}`: {}", form.describe(&pool.mesh)))
            .collect()
    }

    fn init(&self, pool: &Rc<Pool>, seed: u64) -> Result<Vec<Array>> {
        let _span = tracing::info_span!("init", rank = pool.rank()).entered();
        let forms = self.forms(pool);
        let mut details = self.details(&forms, pool);
        details.push(format!("the seed {seed}"));
        details.push(format!("the constructor {:016x}", self.traced.graph.digest()));
        pool.ranks.agree_on_lines("an init", &details)?;

        let allocate = |(form, path)| Array::allocate(pool, form, format!("the init of `{path}`"));
        let arrays = forms.into_iter().zip(&self.paths).map(allocate).collect::<Result<Vec<_>>>()?;
        let results = arrays.iter().map(|array| array.block().cloned()).collect::<Result<Vec<_>>>()?;
        let mut inputs = Vec::new();
        if self.traced.seed.is_some() {
            inputs.push(pool.allocate(size_of_val(&seed), |_| "a seed".into())?);
            pool.executor.write(&inputs[0], 0, &seed.to_ne_bytes())?;
        }
        pool.run_once(
            "an init",
            &Module { results: self.layouts.clone(), ..pool.module(self.traced.graph.clone()) },
            &inputs,
            &results,
        )?;
        Ok(arrays)
    }
}

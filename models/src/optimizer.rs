//! AdamW and SGD, for any tree of parameters.

use shardstep::{DType, Error, Result, Tensor, Tree, scope};

use crate::nn::{BatchNorm, Buffer, Linear};

/// How gradients change parameters. By default nothing decays, and nothing is clipped or frozen.
///
/// Both rules are PyTorch's. [`start`](Optimizer::start) makes the state that then does the updates.
#[derive(Clone, Debug)]
#[must_use]
pub struct Optimizer {
    settings: Settings,
    frozen: Vec<String>,
    undecayed: Vec<String>,
}

#[derive(Clone, Copy, Debug, Tree)]
struct Settings {
    rule: Rule,
    weight_decay: f64,
    clip: Option<f64>,
}

#[derive(Clone, Copy, Debug, Tree)]
enum Rule {
    AdamW { beta1: f64, beta2: f64, epsilon: f64 },
    Sgd { momentum: f64 },
}

#[derive(Clone, Copy, PartialEq, Tree)]
enum Role {
    Frozen,
    Undecayed,
    Decayed,
}

/// What an [`Optimizer`] remembers of parameters `P`. Its real form is `OptimizerState<P::Data, Array>`.
#[derive(Tree)]
pub struct OptimizerState<P, T = Tensor> {
    /// How many updates were made, as an `i64`.
    pub steps: T,
    /// The running means of the gradients and of their squares. Those of a frozen parameter have no elements.
    first: Option<P>,
    second: Option<P>,
    settings: Settings,
    roles: Vec<Role>,
}

/// What happened in an update.
#[derive(Tree)]
#[non_exhaustive]
pub struct Update<T = Tensor> {
    /// The length of all gradients together, before clipping. Frozen parameters do not count.
    pub grad_norm: T,
    /// Whether that was NaN or infinite, in which case nothing changed on any rank.
    pub skipped: T,
}

impl Optimizer {
    /// Adam with decoupled weight decay. The usual settings are 0.9, 0.95 or 0.999, and 1e-8.
    pub fn adamw(beta1: f64, beta2: f64, epsilon: f64) -> Self {
        Self::new(Rule::AdamW { beta1, beta2, epsilon })
    }

    /// Gradient descent. With a `momentum` of 0 it keeps no state but the number of steps.
    pub fn sgd(momentum: f64) -> Self {
        Self::new(Rule::Sgd { momentum })
    }

    /// AdamW shrinks parameters by the rate times `decay`. SGD adds `decay` times each to its gradient.
    pub fn weight_decay(mut self, decay: f64) -> Self {
        self.settings.weight_decay = decay;
        self
    }

    /// Scales the gradients down where the length of all together is above `norm`.
    pub fn clip(mut self, norm: f64) -> Self {
        self.settings.clip = Some(norm);
        self
    }

    /// Leaves the parameters whose paths match `pattern` as they are. Their gradients are never computed.
    pub fn freeze(mut self, pattern: &str) -> Self {
        self.frozen.push(pattern.into());
        self
    }

    /// Excludes the parameters whose paths match `pattern` from weight decay.
    pub fn no_decay(mut self, pattern: &str) -> Self {
        self.undecayed.push(pattern.into());
        self
    }

    /// The state before the first update. In a step, it lies as the `parameters` that are the step's arguments do.
    ///
    /// Integers, bools, [buffers](crate::nn::Buffer), quantised weights and a batch norm's running statistics are frozen. Half floats are refused, as small updates would be lost in them.
    #[track_caller]
    pub fn start<P: Tree>(&self, parameters: &P) -> Result<OptimizerState<P>> {
        self.settings.check()?;
        let roles = self.roles(parameters)?;
        let zeros = || {
            let mut roles = roles.iter();
            parameters.map_tensors(|_, parameter| match roles.next() {
                Some(Role::Frozen) => Tensor::zeros(vec![0; parameter.shape().len()], parameter.dtype()),
                _ => parameter.zeros_like(),
            })
        };
        let (first, second) = match self.settings.rule {
            Rule::AdamW { .. } => (Some(zeros()), Some(zeros())),
            Rule::Sgd { momentum } => ((momentum > 0.0).then(zeros), None),
        };
        Ok(OptimizerState {
            steps: Tensor::zeros((), DType::I64),
            first,
            second,
            settings: self.settings,
            roles,
        })
    }

    fn new(rule: Rule) -> Self {
        let settings = Settings { rule, weight_decay: 0.0, clip: None };
        Optimizer { settings, frozen: Vec::new(), undecayed: Vec::new() }
    }

    fn roles(&self, parameters: &impl Tree) -> Result<Vec<Role>> {
        let matching = |patterns: &[String]| -> Result<Vec<String>> {
            let lists = patterns.iter().map(|pattern| parameters.matching_paths(pattern));
            Ok(lists.collect::<Result<Vec<_>>>()?.concat())
        };
        let (mut frozen, undecayed) = (matching(&self.frozen)?, matching(&self.undecayed)?);
        let mut tree = parameters.map_tensors(|_, tensor| tensor);
        let within = |path: &str, names: [&str; 2]| {
            names.map(|name| format!("{path}.{name}").trim_start_matches('.').to_owned())
        };
        tree.visit(|path, _: &mut Buffer| frozen.push(path.into()));
        tree.visit(|path, _: &mut BatchNorm| frozen.extend(within(path, ["running_mean", "running_var"])));
        tree.visit(|path, _: &mut Linear| frozen.extend(within(path, ["weight_scale", "weight_zero_point"])));
        let role = |(path, parameter): (String, Tensor)| match parameter.dtype() {
            dtype if !dtype.is_float() || frozen.contains(&path) => Ok(Role::Frozen),
            dtype @ (DType::F16 | DType::BF16) => {
                Err(Error::new(format!("`{path}` is {dtype}: train it in f32, and cast it where it is used")))
            }
            _ if undecayed.contains(&path) => Ok(Role::Undecayed),
            _ => Ok(Role::Decayed),
        };
        let roles = parameters.named_tensors().into_iter().map(role).collect::<Result<Vec<_>>>()?;
        if roles.iter().all(|&role| role == Role::Frozen) {
            return Err(Error::new("there is nothing to train: every parameter is frozen"));
        }
        Ok(roles)
    }
}

impl Settings {
    fn check(self) -> Result {
        let fraction = |name, value| (name, value, 0.0..1.0, "from 0 to below 1");
        let positive = |name, value| (name, value, f64::from(f32::MIN_POSITIVE)..f64::INFINITY, "above 0");
        let mut limits = match self.rule {
            Rule::AdamW { beta1, beta2, epsilon } => {
                vec![
                    fraction("the first beta", beta1),
                    fraction("the second beta", beta2),
                    positive("epsilon", epsilon),
                ]
            }
            Rule::Sgd { momentum } => vec![fraction("the momentum", momentum)],
        };
        limits.push(("the weight decay", self.weight_decay, 0.0..f64::INFINITY, "0 or more"));
        limits.extend(self.clip.map(|norm| positive("the norm to clip at", norm)));
        match limits.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, expected)) => {
                Err(Error::new(format!("{name} is {value}, but must be {expected}")))
            }
            None => Ok(()),
        }
    }
}

impl<P: Tree> OptimizerState<P> {
    /// Moves `parameters` against their `gradients` at the learning `rate`, a float without dimensions.
    ///
    /// Fails if either tree has other tensors, in number or in shape, than the one that the state was started with.
    pub fn update(&mut self, parameters: &mut P, gradients: &P, rate: Tensor) -> Result<Update> {
        scope("optimizer", || {
            let mut slots = self.slots(parameters, gradients)?;
            let trained = slots.iter().filter(|slot| slot.role != Role::Frozen);
            let squares: Vec<_> = trained.map(|slot| slot.gradient.square().sum(..).unsqueeze(0)).collect();
            let grad_norm = Tensor::cat(squares, 0).sum(..).sqrt();
            let is_finite = grad_norm.lt(f64::INFINITY);
            let scale = self.settings.clip.map(|norm| (norm / (grad_norm + 1e-6)).minimum(1.0));
            let common = Common { settings: self.settings, rate, scale, is_finite, number: self.steps + 1 };
            slots.iter_mut().filter(|slot| slot.role != Role::Frozen).for_each(|slot| common.apply(slot));

            let refill = |tree: &mut P, part: fn(&Slot) -> Option<Tensor>| {
                let mut slots = slots.iter();
                *tree = tree.map_tensors(|_, old| slots.next().and_then(part).unwrap_or(old));
            };
            refill(parameters, |slot| Some(slot.parameter));
            self.first.iter_mut().for_each(|first| refill(first, |slot| slot.first));
            self.second.iter_mut().for_each(|second| refill(second, |slot| slot.second));
            self.steps += is_finite.cast(DType::I64);
            Ok(Update { grad_norm, skipped: !is_finite })
        })
    }

    fn slots(&self, parameters: &P, gradients: &P) -> Result<Vec<Slot>> {
        let tensors = |tree: &P| tree.named_tensors().into_iter().map(|named| named.1).collect::<Vec<_>>();
        let (paths, parameters): (Vec<_>, Vec<_>) = parameters.named_tensors().into_iter().unzip();
        let gradients = tensors(gradients);
        let [first, second] = [&self.first, &self.second].map(|means| means.as_ref().map(tensors));
        let counts = [parameters.len(), gradients.len(), self.roles.len()];
        if counts != [counts[0]; 3] {
            let [parameters, gradients, known] = counts;
            return Err(Error::new(format!(
                "an optimizer of {known} tensors got {parameters} and {gradients} gradients"
            )));
        }
        let slot = |at: usize| Slot {
            parameter: parameters[at],
            gradient: gradients[at],
            first: first.as_ref().map(|first| first[at]),
            second: second.as_ref().map(|second| second[at]),
            role: self.roles[at],
        };
        paths.iter().enumerate().map(|(at, path)| slot(at).checked(path)).collect()
    }
}

/// One parameter, with all that belongs to it.
struct Slot {
    parameter: Tensor,
    gradient: Tensor,
    first: Option<Tensor>,
    second: Option<Tensor>,
    role: Role,
}

impl Slot {
    /// Refuses other shapes than the parameter's, as the update would broadcast them.
    fn checked(self, path: &str) -> Result<Self> {
        let sizes = |tensor: Tensor| tensor.shape().into_iter().map(|size| size.known()).collect::<Vec<_>>();
        for (name, tensor) in [("gradient", Some(self.gradient)), ("state", self.first)] {
            let differs =
                |&tensor: &Tensor| self.role != Role::Frozen && sizes(tensor) != sizes(self.parameter);
            if let Some(tensor) = tensor.filter(differs) {
                let [own, other] = [self.parameter, tensor].map(Tensor::shape);
                return Err(Error::new(format!(
                    "`{path}` has the shape {own:?}, but its {name} has {other:?}"
                )));
            }
        }
        Ok(self)
    }
}

/// What the updates of all parameters share.
struct Common {
    settings: Settings,
    rate: Tensor,
    /// The factor that clips.
    scale: Option<Tensor>,
    is_finite: Tensor,
    /// Of this update, from 1.
    number: Tensor,
}

impl Common {
    fn apply(&self, slot: &mut Slot) {
        let Slot { parameter, first, second, .. } = slot;
        let gradient =
            self.scale.map_or(slot.gradient, |scale| slot.gradient * scale.cast(parameter.dtype()));
        let decay = if slot.role == Role::Decayed { self.settings.weight_decay } else { 0.0 };
        let (old, rate) = (*parameter, self.rate.cast(DType::F64));
        // Later work reads what is stored, so that the old value can be overwritten at once.
        let store = |place: &mut Tensor, value: Tensor| {
            *place = self.is_finite.select(value, *place);
            *place
        };
        let scalar = |value: Tensor| value.cast(old.dtype());
        let new = match (self.settings.rule, first, second) {
            (Rule::AdamW { beta1, beta2, epsilon }, Some(first), Some(second)) => {
                let mean = store(first, *first * beta1 + gradient * (1.0 - beta1));
                let square = store(second, *second * beta2 + gradient.square() * (1.0 - beta2));
                let filled = |beta: f64| 1.0 - Tensor::full((), beta, DType::F64).pow(self.number);
                let spread = square.sqrt() * scalar(filled(beta2).rsqrt()) + epsilon;
                old * scalar(1.0 - rate * decay) - mean / spread * scalar(rate / filled(beta1))
            }
            (Rule::Sgd { momentum }, Some(velocity), _) => {
                old - store(velocity, *velocity * momentum + gradient + old * decay) * scalar(rate)
            }
            _ => old - (gradient + old * decay) * scalar(rate),
        };
        let _stored = store(parameter, new);
    }
}

//! The cases of an `ops` folder, and what each means in tensors.

use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde::Deserialize;
use shardstep::{
    AttentionOptions, DType, Keep, ReduceDims, Tensor, WindowOptions, bf16, einsum, f16, ndarray::ArrayD,
};

use crate::sharding::values::Values;

#[derive(Deserialize)]
pub struct Case<T = Values> {
    pub name: String,
    op: String,
    note: String,
    attrs: Attributes,
    pub inputs: Vec<T>,
    pub outputs: Vec<T>,
    /// The gradient of the first output, if the case has gradients, and those of the inputs that follow from it.
    pub grad_output: Option<T>,
    pub grad_inputs: Vec<Option<T>>,
    pub tol: f64,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Attributes {
    dim: isize,
    dim0: isize,
    dim1: isize,
    dims: Vec<isize>,
    keepdim: bool,
    eps: f64,
    reduction: String,
    ignore_index: Option<i64>,
    causal: bool,
    scale: f64,
    shape: Vec<isize>,
    start: usize,
    end: usize,
    step: usize,
    k: usize,
    dtype: String,
    by: isize,
    equation: String,
    size: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
}

pub fn load(folder: &Path) -> Vec<Case> {
    let bytes = fs::read(folder.join("cases.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let read = |name: String| values(&file.tensor(&name).unwrap());
    let case = |line| {
        let Case { name, op, note, attrs, inputs, outputs, grad_output, grad_inputs, tol } =
            serde_json::from_str(line).unwrap();
        let [inputs, outputs] = [inputs, outputs].map(|names: Vec<_>| names.into_iter().map(read).collect());
        let grad_inputs = grad_inputs.into_iter().map(|name| name.map(read)).collect();
        Case { name, op, note, attrs, inputs, outputs, grad_output: grad_output.map(read), grad_inputs, tol }
    };
    let cases: Vec<Case> =
        fs::read_to_string(folder.join("cases.jsonl")).unwrap().lines().map(case).collect();

    assert!(!cases.is_empty());
    cases
}

fn values(view: &TensorView) -> Values {
    fn each<const N: usize>(view: &TensorView, read: impl Fn([u8; N]) -> f64) -> Vec<f64> {
        view.data().as_chunks().0.iter().copied().map(read).collect()
    }
    let (dtype, numbers) = match view.dtype() {
        Dtype::BOOL => (DType::Bool, each(view, |[byte]| byte.into())),
        Dtype::I64 => (DType::I64, each(view, |bytes| i64::from_le_bytes(bytes) as f64)),
        Dtype::F16 => (DType::F16, each(view, |bytes| f16::from_le_bytes(bytes).into())),
        Dtype::BF16 => (DType::BF16, each(view, |bytes| bf16::from_le_bytes(bytes).into())),
        Dtype::F32 => (DType::F32, each(view, |bytes| f32::from_le_bytes(bytes).into())),
        other => panic!("the oracle has a tensor of {other}"),
    };
    Values { dtype, numbers: ArrayD::from_shape_vec(view.shape(), numbers).unwrap() }
}

impl Case {
    /// Whether the op can be traced without knowing dimension `dim` of this `input`.
    pub fn may_vary(&self, input: usize, dim: usize) -> bool {
        match &*self.op {
            "attention" => !matches!(dim, 1 | 3),
            "conv1d" | "conv2d" => input == 0 && dim != 1,
            op => op != "reshape",
        }
    }

    /// The tensors that should equal `outputs`, or their first ones where the oracle leaves the rest open.
    pub fn apply(&self, inputs: &[Tensor]) -> Vec<Tensor> {
        let (x, &Attributes { dim, keepdim, k, .. }) = (inputs[0], &self.attrs);
        let kept = |y: Tensor| if keepdim { y.unsqueeze(dim) } else { y };
        match &*self.op {
            "max" => vec![kept(x.max(dim)), kept(x.argmax(dim))],
            "min" => vec![kept(x.min(dim)), kept(x.argmin(dim))],
            "argmax" => vec![kept(x.argmax(dim))],
            "topk" if self.note.contains("values only") => vec![x.topk(k, dim).0],
            "topk" => <[_; 2]>::from(x.topk(k, dim)).into(),
            "sort" => vec![x.sort(dim), x.argsort(dim)],
            "unique" => <[_; 2]>::from(x.unique(None)).into(),
            "split" => x.split(dim, [k.into(), x.dim(dim) - k]).into(),
            _ => vec![self.only_output(inputs)],
        }
    }

    /// The tensors that should equal those of `grad_inputs` that there are.
    pub fn gradients(&self, inputs: &[Tensor], upstream: Tensor) -> Vec<Tensor> {
        let (x, &Attributes { dim, keepdim, .. }) = (inputs[0], &self.attrs);
        // These give the first of equal elements all of the gradient.
        let output = match &*self.op {
            "max" => x.topk(1, dim).0,
            "min" => -(-x).topk(1, dim).0,
            _ => self.apply(inputs)[0],
        };
        let upstream = if self.op == "masked_select" {
            upstream.take(0, Tensor::arange(output.dim(0)))
        } else {
            upstream
        };
        let output =
            if matches!(&*self.op, "max" | "min") && !keepdim { output.squeeze(dim) } else { output };
        let all = (output * upstream).sum(..).grad(&inputs.to_vec());
        all.into_iter()
            .zip(&self.grad_inputs)
            .filter(|(_, wanted)| wanted.is_some())
            .map(|(gradient, _)| gradient)
            .collect()
    }

    fn only_output(&self, inputs: &[Tensor]) -> Tensor {
        let attrs = &self.attrs;
        match (&*self.op, inputs) {
            ("matmul" | "bmm", &[a, b]) => a.matmul(b),
            ("add", &[a, b]) => a + b,
            ("sub", &[a, b]) => a - b,
            ("mul", &[a, b]) => a * b,
            ("div", &[a, b]) => a / b,
            ("exp", [x]) => x.exp(),
            ("log", [x]) => x.log(),
            ("tanh", [x]) => x.tanh(),
            ("sigmoid", [x]) => x.sigmoid(),
            ("rsqrt", [x]) => x.rsqrt(),
            ("relu", [x]) => x.relu(),
            ("gelu_erf", [x]) => x.gelu(),
            ("gelu_tanh", [x]) => x.gelu_tanh(),
            ("silu", [x]) => x.silu(),
            ("sum", [x]) => x.sum(attrs.reduced()),
            ("mean", [x]) => x.mean(attrs.reduced()),
            ("amax", [x]) => x.max(attrs.reduced()),
            ("amin", [x]) => x.min(attrs.reduced()),
            ("softmax", [x]) => x.softmax(attrs.dim),
            ("log_softmax", [x]) => x.log_softmax(attrs.dim),
            ("cumsum", [x]) => x.cumsum(attrs.dim),
            ("layer_norm", &[x, weight, bias]) => x.layer_norm(weight, bias, attrs.eps),
            ("rms_norm", &[x, weight]) => x.rms_norm(weight, attrs.eps),
            ("masked_select", &[x, mask]) => x.masked_select(mask, None),
            ("nonzero", &[x]) => x.nonzero(None),
            ("embedding", &[table, ids]) => table.take(0, ids),
            ("cross_entropy", &[logits, targets]) => attrs.cross_entropy(logits, targets),
            ("attention", &[q, k, v]) => {
                let options = AttentionOptions::new().scale(attrs.scale);
                q.attention(k, v, if attrs.causal { options.causal() } else { options })
            }
            ("reshape", [x]) => x.reshape(attrs.full_shape(self.inputs[0].numbers.len())),
            ("transpose", [x]) => x.transpose(attrs.dim0, attrs.dim1),
            ("slice", [x]) => x.slice(attrs.dim, attrs.start, attrs.end, attrs.step),
            ("cat", parts) => Tensor::cat(parts, attrs.dim),
            ("where", &[condition, a, b]) => condition.select(a, b),
            ("index_select", &[x, index]) => x.take(attrs.dim, index),
            ("index_add", &[x, index, values]) => x.index_add(attrs.dim, index, values),
            ("cast", [x]) if attrs.dtype == "bf16" => x.cast(DType::BF16),
            ("cast", [x]) if attrs.dtype == "f16" => x.cast(DType::F16),
            ("conv1d", &[x, weight]) => x.conv1d(weight, &attrs.windows()),
            ("conv2d", &[x, weight]) => x.conv2d(weight, &attrs.windows()),
            ("max_pool", [x]) => x.max_pool(&attrs.size, &attrs.windows()),
            ("avg_pool", [x]) => x.avg_pool(&attrs.size, &attrs.windows()),
            ("gather", &[x, index]) => x.gather(attrs.dim, index),
            ("scatter", &[x, index, values]) => x.scatter(attrs.dim, index, values),
            ("scatter_add", &[x, index, values]) => x.scatter_add(attrs.dim, index, values),
            ("stack", parts) => Tensor::stack(parts, attrs.dim),
            ("flip", [x]) => x.flip(attrs.dim),
            ("roll", [x]) => x.roll(attrs.dim, attrs.by),
            ("tril", [x]) => x.tril(attrs.by),
            ("one_hot", [x]) => x.one_hot(attrs.k),
            ("var", [x]) => x.var(attrs.reduced(), attrs.k),
            ("logsumexp", [x]) => x.logsumexp(attrs.reduced()),
            ("log1p", [x]) => x.log1p(),
            ("expm1", [x]) => x.expm1(),
            ("softplus", [x]) => x.softplus(),
            ("log_sigmoid", [x]) => x.log_sigmoid(),
            ("einsum", all) => einsum(&attrs.equation, all),
            _ => panic!("{} is a case of an unknown op", self.name),
        }
    }
}

impl Attributes {
    fn windows(&self) -> WindowOptions {
        WindowOptions::new().stride(&self.stride).padding(&self.padding).dilation(&self.dilation)
    }

    fn reduced(&self) -> ReduceDims {
        if self.keepdim { Keep(&self.dims[..]).into() } else { self.dims[..].into() }
    }

    /// `shape`, with its -1 worked out.
    fn full_shape(&self, elements: usize) -> Vec<usize> {
        let stated = self.shape.iter().product::<isize>().unsigned_abs();
        self.shape.iter().map(|&size| size.try_into().unwrap_or_else(|_| elements / stated)).collect()
    }

    fn cross_entropy(&self, logits: Tensor, targets: Tensor) -> Tensor {
        let losses = logits.cross_entropy(targets, self.ignore_index);
        match (&*self.reduction, self.ignore_index) {
            ("none", _) => losses,
            ("sum", _) => losses.sum(..),
            (_, Some(ignored)) => losses.sum(..) / targets.ne(ignored).sum(..),
            (_, None) => losses.mean(..),
        }
    }
}

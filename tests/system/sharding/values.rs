//! Host data of any element type, and the ways of splitting it over a job.

use shardstep::{Array, DType, Element, Job, bf16, f16, ndarray::ArrayD};

use crate::support::Outcome;

/// Each dimension that is split and its mesh axis, outer cuts first.
pub type Splits = Vec<(usize, String)>;

/// Every way to split a tensor of `dims` dimensions, in every order of cuts. The first splits nothing.
pub fn all_splits(dims: usize, job: &Job) -> Vec<Splits> {
    let mut all = vec![Splits::new()];
    for (axis, _) in job.axes() {
        for (splits, dim) in all.clone().iter().flat_map(|splits| (0..dims).map(move |dim| (splits, dim))) {
            let outer_places = (0..splits.len()).filter(|&at| splits[at].0 == dim);
            for at in outer_places.chain([splits.len()]) {
                all.push([&splits[..at], &[(dim, axis.clone())], &splits[at..]].concat());
            }
        }
    }
    all
}

/// The elements of a tensor of `dtype`, all of which an `f64` holds exactly.
#[derive(Clone, Debug)]
pub struct Values {
    pub dtype: DType,
    pub numbers: ArrayD<f64>,
}

impl Values {
    pub fn gather(array: &Array) -> Outcome<Values> {
        let numbers = match array.dtype() {
            DType::Bool => array.gather::<bool>()?.mapv(f64::from),
            DType::I32 | DType::I64 => array.gather::<i64>()?.mapv(|number| number as f64),
            _ => array.gather()?,
        };
        Ok(Values { dtype: array.dtype(), numbers })
    }

    pub fn place(&self, job: &Job, splits: &Splits) -> Outcome<Array> {
        match self.dtype {
            DType::Bool => self.place_as(job, splits, |number| number != 0.0),
            DType::I32 => self.place_as(job, splits, |number| number as i32),
            DType::I64 => self.place_as(job, splits, |number| number as i64),
            DType::F16 => self.place_as(job, splits, f16::from_f64),
            DType::BF16 => self.place_as(job, splits, bf16::from_f64),
            DType::F32 => self.place_as(job, splits, |number| number as f32),
            _ => self.place_as(job, splits, |number| number),
        }
    }

    fn place_as<T: Element>(&self, job: &Job, splits: &Splits, convert: fn(f64) -> T) -> Outcome<Array> {
        let splits: Vec<_> = splits.iter().map(|(dim, axis)| (*dim, axis.as_str())).collect();
        Ok(job.array(&self.numbers.mapv(convert), &splits[..])?)
    }

    /// Requires equal types, shapes, infinities and places of NaNs, and other numbers within
    /// `tolerance * (1 + |want|)`. A tolerance of 0 tells the two zeros apart.
    pub fn check(&self, want: &Values, tolerance: f64) -> Outcome {
        let is_close = |(got, want): (&f64, &f64)| match want.is_finite() && tolerance > 0.0 {
            true => (got - want).abs() <= tolerance * (1.0 + want.abs()),
            false => got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
        };
        let alike = (self.dtype, self.numbers.shape()) == (want.dtype, want.numbers.shape());
        if alike && self.numbers.iter().zip(&want.numbers).all(is_close) {
            return Ok(());
        }
        Err(format!("got {self:?},\nbut want {want:?}").into())
    }
}

//! Exporting a model straight from its files, so that only one tensor is in memory at a time.

use std::{cell::RefCell, collections::BTreeMap, path::Path};

use shardstep::{Array, Checkpoint, DType, Data, Dim, Job, Tensor};

use crate::{
    Result,
    model::Model,
    nn::lora::matrices_of,
    pretrained::{Pretrained, Sources},
    weights::{layout::Stored, write::Entry},
};

impl Pretrained {
    /// As [`Pretrained::export`], without loading the model, and in files of about `file_bytes` at most. Its adapter is merged, and
    /// quantised weights are widened. The names of the tensors, and any besides the text model's, are those in `original`.
    pub fn convert(
        &self,
        job: &Job,
        original: &Path,
        dtype: DType,
        folder: &Path,
        file_bytes: usize,
    ) -> Result {
        let source = Pretrained { config: self.config.clone().dequantized(), ..self.clone() };
        let (file, adapter) = source.open_files()?;
        let Sources { names, derived, complaint } = source.sources(job, &file, adapter.as_ref())?;
        complaint.map_or(Ok(()), Err)?;
        let (blank, derived) =
            (job.create(|| Model::blank(&source.config, dtype)).shapes()?, RefCell::new(derived));
        let forms = BTreeMap::from_iter(blank.named_arrays());
        // Each is loaded as `f32` if it is yet to be rounded.
        let load = |path: &str, is_final: bool| {
            let dtype = if is_final { forms[path].dtype() } else { DType::F32 };
            let tensor =
                job.create(|| BTreeMap::from([(path.to_owned(), Tensor::zeros(forms[path].shape(), dtype))]));
            let tensor = tensor.rename(|path| names.get(path).map_or(path, String::as_str).into());
            let elements = derived.borrow_mut().remove(path);
            let tensor = elements.into_iter().fold(tensor, |tensor, elements| tensor.derive(path, elements));
            Ok::<_, crate::models::Error>(
                tensor.load(&self.weights)?.remove(path).ok_or("nothing was loaded")?,
            )
        };
        let merged = |path: &str| -> Result<Array> {
            let layer = path.trim_end_matches(".weight");
            let group =
                self.config.adapters.iter().find(|group| group.layers.iter().any(|own| own.0 == layer));
            let Some(group) = group else { return load(path, true) };
            let ([a, b], is_transposed) = (matrices_of(layer), self.config.is_gpt2() && layer != "lm_head");
            let (weight, a, b) = (load(path, false)?, load(&a, false)?, load(&b, false)?);
            Ok(job.step(merge).run(&weight, &a, &b, group.scale, is_transposed)?)
        };
        let entry = |stored: Stored| {
            let own = forms[&stored.parts[0].path].dtype();
            let (names, shape, merged) = (stored.names(), stored.shape(), &merged);
            let bytes = move || {
                let parts = stored.parts.iter().map(|part| Ok((part.path.clone(), merged(&part.path)?)));
                let parts = parts.collect::<Result<Vec<_>>>()?;
                let arrays = parts.iter().map(|(path, array)| (path.clone(), array)).collect();
                (stored.clone().entry(&arrays, own).bytes)()
            };
            Entry { names, shape, dtype: crate::weights::write::stored_type(own), bytes: Box::new(bytes) }
        };
        self.begin_export(job, dtype, folder)?;
        self.write_weights(job, Checkpoint::open(original).ok(), folder, file_bytes, entry)
    }
}

/// `weight`, with `scale * b a` added.
fn merge(weight: &Tensor, a: &Tensor, b: &Tensor, scale: f64, is_transposed: bool) -> Tensor {
    let (rank, count) =
        (a.dim(0), |x: &Tensor| x.shape().into_iter().fold(Dim::from(1), |all, one| all * one));
    let change = b.reshape([count(b) / rank, rank]).matmul(a.reshape([rank, count(a) / rank])) * scale;
    *weight + if is_transposed { change.transpose(0, 1) } else { change }.reshape(weight.shape())
}

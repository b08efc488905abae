//! The model that a run began with, which an export of the run should resemble.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use shardstep::DType;
use shardstep::models::{Pretrained, Result};

use super::{contents, position::Position};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Original {
    folder: PathBuf,
    dtype: String,
}

impl Original {
    /// That of the run which `model` comes from, or else `model` itself.
    pub fn of(model: &Pretrained) -> Result<Self> {
        let is_checkpoint = contents::saved_as(&model.weights).is_some();
        let checkpoint =
            if is_checkpoint { Some(model.weights.clone()) } else { contents::latest(&model.weights) };
        match checkpoint.and_then(|folder| Position::read(&folder).ok()?.original) {
            Some(original) => Ok(original),
            None => {
                // A type that we lack is no reason not to train.
                let dtype = model.dtype().unwrap_or(DType::F32).to_string();
                Ok(Original { folder: model.folder.canonicalize()?.to_string_lossy().as_ref().into(), dtype })
            }
        }
    }

    pub fn dtype(&self) -> DType {
        [DType::BF16, DType::F16, DType::F64]
            .into_iter()
            .find(|own| own.to_string() == self.dtype)
            .unwrap_or(DType::F32)
    }

    /// The folder with the names of the tensors of `model`, and with those that it has besides its text model.
    pub fn tensors<'a>(&'a self, model: &'a Pretrained) -> Result<&'a Path> {
        if contents::saved_as(&model.weights).is_none() {
            return Ok(&model.weights);
        }
        if model.config.is_multimodal() && !self.folder.is_dir() {
            let (own, folder) = (model.weights.display(), self.folder.display());
            return Err(
                format!("{own} has only the text model, and {folder}, which had the rest, is gone").into()
            );
        }
        Ok(&self.folder)
    }
}

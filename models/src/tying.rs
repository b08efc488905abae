//! Whether a checkpoint's output head is its embedding. Its config may say so wrongly.

use std::{
    fs::File,
    io::{BufReader, Read, Seek, SeekFrom},
    path::Path,
};

use half::{bf16, f16};
use serde_json::Value;
use shardstep::{Checkpoint, DType};

use crate::{Result, hub};

pub(crate) const HEAD: &str = "lm_head.weight";
/// How many elements are compared at a time.
const BLOCK: usize = 1 << 18;

/// Whether `name` is that of a model's token embedding.
pub(crate) fn is_embedding(name: &str) -> bool {
    ["embed_tokens.weight", "wte.weight"].iter().any(|end| name.ends_with(end))
}

/// Whether `folder` stores both an embedding and a head, with different values.
pub(crate) fn has_own_head(folder: &Path) -> Result<bool> {
    // Weights that are absent or damaged are an error only where they are loaded.
    let Ok(checkpoint) = Checkpoint::open(folder) else { return Ok(false) };
    let head = checkpoint.names().find(|name| name.ends_with(HEAD));
    let Some((head, embedding)) = head.zip(checkpoint.names().find(|name| is_embedding(name))) else {
        return Ok(false);
    };
    // A checkpoint of a training run stores no tensor twice.
    if checkpoint.note().is_some() || checkpoint.shape(head) != checkpoint.shape(embedding) {
        return Ok(true);
    }
    let Some((head_dtype, embedding_dtype)) = checkpoint.dtype(head).zip(checkpoint.dtype(embedding)) else {
        return Ok(true);
    };
    let count: usize = checkpoint.shape(head).unwrap_or_default().iter().product();
    let differ = || -> Result<bool> {
        let (mut head, mut embedding) = (open_at(folder, head)?, open_at(folder, embedding)?);
        let (mut a, mut b) = (Vec::new(), Vec::new());
        for start in (0..count).step_by(BLOCK) {
            let length = BLOCK.min(count - start);
            a.resize(length * head_dtype.bytes(), 0);
            b.resize(length * embedding_dtype.bytes(), 0);
            head.read_exact(&mut a)?;
            embedding.read_exact(&mut b)?;
            let same_bits = head_dtype == embedding_dtype && a == b;
            if !same_bits && values(&a, head_dtype).ne(values(&b, embedding_dtype)) {
                return Ok(true);
            }
        }
        Ok(false)
    };
    Ok(differ().map_err(|error| format!("cannot read `{head}` in {}: {error}", folder.display()))?)
}

/// The safetensors file that holds the tensor `name`, at the tensor's first byte.
fn open_at(folder: &Path, name: &str) -> Result<impl Read + use<>> {
    for file in hub::weight_files(folder)? {
        let (mut file, mut length) = (BufReader::new(File::open(folder.join(file))?), [0; 8]);
        file.read_exact(&mut length)?;
        let header: Value = serde_json::from_reader(file.by_ref().take(u64::from_le_bytes(length)))?;
        if let Some(offset) = header[name]["data_offsets"][0].as_i64() {
            file.seek(SeekFrom::Current(offset))?;
            return Ok(file);
        }
    }
    Err(format!("no file holds `{name}`").into())
}

/// What is no float is NaN, and so equals nothing.
fn values(bytes: &[u8], dtype: DType) -> impl Iterator<Item = f64> {
    bytes.chunks_exact(dtype.bytes()).map(move |bytes| {
        let bits = bytes.iter().rfold(0, |bits, &byte| (bits << 8) | u64::from(byte));
        match dtype {
            DType::F16 => f16::from_bits(bits as u16).into(),
            DType::BF16 => bf16::from_bits(bits as u16).into(),
            DType::F32 => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits),
            _ => f64::NAN,
        }
    })
}

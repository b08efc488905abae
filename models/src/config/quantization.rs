//! The `quantization_config` of `config.json`.

use serde_json::{Map, Value};
use shardstep::{Code, Tree};

use super::{Fields, common::MAX_WIDTH};
use crate::{Result, nn::Scheme};

pub(crate) const FIELD: &str = "quantization_config";
/// The inputs that share a scale in MXFP4.
const MICROSCALING_BLOCK: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Tree)]
pub(crate) struct Quantization {
    /// How the checkpoint holds its matrices, and how a model does.
    pub stored: Option<(Format, Scheme)>,
    pub held: Option<Scheme>,
    /// The stored matrices that are not quantised, if the checkpoint has been looked at.
    pub plain: Option<Vec<String>>,
}

/// Whose layout the stored tensors have.
#[derive(Clone, Copy, Debug, PartialEq, Tree)]
pub(crate) enum Format {
    /// So many neighbouring `rows` share a scale.
    Fp8 {
        rows: usize,
    },
    /// That of compressed-tensors, for 4-bit integers.
    Packed,
    Awq,
    /// Its first version stores each zero less 1.
    Gptq {
        zero_offset: u8,
    },
    Mxfp4,
}

/// Settings that only say how activations or the cache might be rounded are ignored: we keep those wide.
pub(super) fn read(config: &Fields, is_gpt2: bool) -> Result<Quantization> {
    let Some(fields) = config.object(FIELD)? else { return Ok(Quantization::default()) };
    if is_gpt2 {
        return Err(config.refuse(FIELD, "which is not supported for gpt2"));
    }
    let (format, scheme) = match fields.text("quant_method", None)?.to_lowercase().as_str() {
        "fp8" => {
            fields.unsupported_unless("fmt", "e4m3")?;
            fp8(&fields, "weight_block_size")?
        }
        "compressed-tensors" => compressed(&fields)?,
        "awq" => {
            if !fields.text(fields.spelling("version", "format"), Some("gemm"))?.eq_ignore_ascii_case("gemm")
            {
                return Err(fields.refuse(fields.spelling("version", "format"), "but only gemm is supported"));
            }
            fields.unsupported_unless("zero_point", true)?;
            (Format::Awq, integers(&fields, true, false)?)
        }
        "gptq" => {
            fields.unsupported_unless("dynamic", Map::new())?;
            let name = fields.spelling("checkpoint_format", "format");
            let zero_offset = match fields.text(name, Some("gptq"))? {
                "gptq" => 1,
                "gptq_v2" => 0,
                _ => return Err(fields.refuse(name, "but only gptq and gptq_v2 are supported")),
            };
            (
                Format::Gptq { zero_offset },
                integers(&fields, !fields.flag("sym", true)?, fields.flag("desc_act", false)?)?,
            )
        }
        "mxfp4" => (Format::Mxfp4, Scheme::new(Code::E2M1, Some(MICROSCALING_BLOCK))),
        _ => {
            return Err(fields.refuse(
                "quant_method",
                "but only awq, compressed-tensors, fp8, gptq and mxfp4 are supported",
            ));
        }
    };
    Ok(Quantization { stored: Some((format, scheme)), held: Some(scheme), plain: None })
}

/// The field `blocks` has the rows and the columns that share a scale.
fn fp8(fields: &Fields, blocks: &str) -> Result<(Format, Scheme)> {
    let size =
        |value: &Value| usize::try_from(value.as_u64()?).ok().filter(|size| (1..=MAX_WIDTH).contains(size));
    let sizes = fields.list(blocks, 2, "sizes", size)?;
    let group = sizes.as_ref().map(|sizes| whole_words(fields, blocks, sizes[1])).transpose()?;
    Ok((Format::Fp8 { rows: sizes.map_or(1, |sizes| sizes[0]) }, Scheme::new(Code::E4M3, group)))
}

fn integers(fields: &Fields, has_zeros: bool, is_reordered: bool) -> Result<Scheme> {
    let bits = fields.spelling("bits", "num_bits");
    if fields.count(bits, None, 64)? != 4 {
        return Err(fields.refuse(bits, "but only integers of 4 bits are supported"));
    }
    let group = group(fields)?;
    Ok(Scheme { has_zeros, is_reordered: is_reordered && group.is_some(), ..Scheme::new(Code::U4, group) })
}

/// -1 stands for a whole row.
fn group(fields: &Fields) -> Result<Option<usize>> {
    match fields.get("group_size").filter(|size| size.as_i64() != Some(-1)) {
        Some(_) => whole_words(fields, "group_size", fields.count("group_size", None, MAX_WIDTH)?).map(Some),
        None => Ok(None),
    }
}

fn whole_words(fields: &Fields, name: &str, group: usize) -> Result<usize> {
    if group.is_multiple_of(8) {
        Ok(group)
    } else {
        Err(fields.refuse(name, "but a group must be a multiple of 8"))
    }
}

fn compressed(fields: &Fields) -> Result<(Format, Scheme)> {
    fields.unsupported_unless("transform_config", Map::new())?;
    fields
        .object("sparsity_config")?
        .iter()
        .try_for_each(|sparsity| sparsity.unsupported_unless("format", "dense"))?;
    let groups = fields
        .object("config_groups")?
        .ok_or_else(|| fields.refuse("config_groups", "but must be an object"))?;
    let of_group = |name: &str| -> Result<(Format, Scheme)> {
        let group = groups.object(name)?.ok_or_else(|| groups.refuse(name, "but must be an object"))?;
        let weights =
            group.object("weights")?.ok_or_else(|| group.refuse("weights", "but must be an object"))?;
        let holder = if group.get("format").is_some() { &group } else { fields };
        match (holder.text("format", None)?, weights.text("type", Some("int"))?) {
            ("float-quantized" | "naive-quantized", "float") => {
                weights.unsupported_unless("num_bits", 8)?;
                weights.unsupported_unless("symmetric", true)?;
                let (format, scheme) = fp8(&weights, "block_structure")?;
                Ok((format, Scheme { group: scheme.group.or(self::group(&weights)?), ..scheme }))
            }
            ("pack-quantized", "int") => {
                let order = weights.get("actorder");
                let is_reordered =
                    order.is_some_and(|order| *order == true || *order == "group" || *order == "dynamic");
                Ok((Format::Packed, integers(&weights, !weights.flag("symmetric", true)?, is_reordered)?))
            }
            _ => Err(holder
                .refuse("format", "but only float-quantized FP8 and pack-quantized integers are supported")),
        }
    };
    let mut all = groups.names().map(of_group).collect::<Result<Vec<_>>>()?;
    all.dedup();
    match all[..] {
        [only] => Ok(only),
        _ => Err(fields.refuse("config_groups", "but all weights must have one scheme")),
    }
}

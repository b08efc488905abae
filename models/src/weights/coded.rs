//! Quantised matrices, in the layouts of their makers.

use shardstep::{Checkpoint, Code};

use super::matrix::{FLOATS, Table, Wanted};
use crate::{Result, config::quantization::Format, nn::Scheme};

const WORDS: &[&str] = &["I32"];
const BYTES: &[&str] = &["U8"];
/// The greatest finite number of FP8.
const MOST_FP8: f32 = 448.0;

/// One stored matrix.
pub(super) struct Coded<'a> {
    format: Format,
    scheme: Scheme,
    numbers: Table<'a>,
    /// Both have a row for each of the matrix's, or for each block of those, and a column for each group.
    scales: Table<'a>,
    zeros: Option<Table<'a>>,
    /// The group of each column, unless they are in order.
    groups: Option<Table<'a>>,
    /// The columns, sorted by those.
    order: Option<Vec<usize>>,
    columns: usize,
}

impl<'a> Coded<'a> {
    /// The matrices of `[rows, columns]` that the weight `name` stands for, and the names of all tensors that make them up.
    pub fn read(
        checkpoint: &'a Checkpoint,
        name: &str,
        (format, scheme): (Format, Scheme),
        stacked: Option<usize>,
        [rows, columns]: [usize; 2],
    ) -> Result<(Vec<Self>, Vec<String>)> {
        let (count, mut used) = (scheme.groups(columns)[0], Vec::new());
        let stem = name.strip_suffix(".weight").unwrap_or(name);
        let mut tables = |name: String, types, shape: &[usize]| {
            used.push(name.clone());
            Wanted { checkpoint, name, types }.tables(stacked, shape, shape.iter().skip(1).product())
        };
        let turned = |all: Vec<Table<'a>>| Vec::from_iter(all.into_iter().map(Table::transposed));
        let (numbers, scales, zeros) = match format {
            Format::Fp8 { rows: block } => {
                let scale = Some(format!("{name}_scale_inv"))
                    .filter(|own| checkpoint.shape(own).is_some())
                    .unwrap_or(format!("{name}_scale"));
                let shape = checkpoint
                    .shape(&scale)
                    .and_then(|shape| shape.get(stacked.iter().len()..))
                    .unwrap_or(&[0]);
                let scales = match shape.iter().product() {
                    1 if count == 1 => Vec::from_iter(
                        tables(scale, FLOATS, shape)?.into_iter().map(|one| Table { strides: [0; 2], ..one }),
                    ),
                    _ => tables(scale, FLOATS, &[rows.div_ceil(block), count])?,
                };
                (tables(name.into(), &["F8_E4M3"], &[rows, columns])?, scales, None)
            }
            Format::Packed => (
                tables(format!("{name}_packed"), WORDS, &[rows, columns.div_ceil(8)])?,
                tables(format!("{name}_scale"), FLOATS, &[rows, count])?,
                scheme
                    .has_zeros
                    .then(|| tables(format!("{name}_zero_point"), WORDS, &[rows.div_ceil(8), count]))
                    .transpose()?,
            ),
            Format::Awq | Format::Gptq { .. } => {
                let shape = if format == Format::Awq {
                    [columns, rows.div_ceil(8)]
                } else {
                    [columns.div_ceil(8), rows]
                };
                (
                    turned(tables(format!("{stem}.qweight"), WORDS, &shape)?),
                    turned(tables(format!("{stem}.scales"), FLOATS, &[count, rows])?),
                    Some(turned(tables(format!("{stem}.qzeros"), WORDS, &[count, rows.div_ceil(8)])?)),
                )
            }
            Format::Mxfp4 => (
                tables(format!("{name}_blocks"), BYTES, &[rows, count, scheme.group.unwrap_or(columns) / 2])?,
                tables(format!("{name}_scales"), BYTES, &[rows, count])?,
                None,
            ),
        };
        let groups = [format!("{stem}.g_idx"), format!("{name}_g_idx")]
            .into_iter()
            .find(|own| checkpoint.shape(own).is_some());
        let groups = groups.map(|groups| tables(groups, WORDS, &[columns])).transpose()?;
        used.extend(["_shape", "_zero_point"].map(|end| format!("{name}{end}")));
        let coded = |at: usize| {
            let (zeros, groups) = (zeros.as_ref().map(|all| all[at]), groups.as_ref().map(|all| all[at]));
            Coded {
                format,
                scheme,
                numbers: numbers[at],
                scales: scales[at],
                zeros,
                groups,
                order: None,
                columns,
            }
            .checked(name, rows)
        };
        Ok(((0..numbers.len()).map(coded).collect::<Result<_>>()?, used))
    }

    /// Refuses what the config did not announce.
    fn checked(mut self, name: &str, rows: usize) -> Result<Self> {
        let mut order = Vec::from_iter(0..self.columns);
        order.sort_by_key(|&column| self.group(column));
        let size = self.scheme.group.unwrap_or(self.columns);
        let is_plain = order.is_sorted();
        if (!is_plain && !self.scheme.is_reordered)
            || order.iter().enumerate().any(|(at, &column)| self.group(column) != at / size)
        {
            return Err(
                format!("the groups of `{name}` (its g_idx) do not fit the quantization_config").into()
            );
        }
        let groups = self.scheme.groups(self.columns)[0];
        let is_off_centre = |at: usize| self.zero(at / groups, at % groups) != self.scheme.usual_zero();
        if self.zeros.is_some() && !self.scheme.has_zeros && (0..rows * groups).any(is_off_centre) {
            return Err(format!(
                "the quantization_config says that `{name}` is symmetric, but its zeros are not 8"
            )
            .into());
        }
        self.order = (!is_plain).then_some(order);
        Ok(self)
    }

    fn group(&self, column: usize) -> usize {
        self.groups.map_or(column / self.scheme.group.unwrap_or(self.columns), |groups| {
            groups.bits(column, 0) as usize
        })
    }

    /// The column that comes at this place, once they are sorted by their groups.
    pub fn column(&self, place: usize) -> usize {
        self.order.as_ref().map_or(place, |order| order[place])
    }

    /// The number that a word of 8 rows has for `row`. AWQ has the even rows first.
    fn of_row(&self, table: &Table, row: usize, column: usize) -> u32 {
        let shift = if self.format == Format::Awq { Code::U4.shift(row) } else { row % 8 * 4 };
        (table.bits(row / 8, column) >> shift) as u32 & 15
    }

    fn number(&self, row: usize, column: usize) -> u32 {
        match self.format {
            Format::Fp8 { .. } => self.numbers.from(row, column)[0].into(),
            Format::Awq => self.of_row(&self.numbers, row, column),
            Format::Mxfp4 => u32::from(self.numbers.from(row, column / 2)[0] >> (column % 2 * 4)) & 15,
            Format::Packed | Format::Gptq { .. } => {
                u32::from(self.numbers.from(row, column / 8)[column % 8 / 2] >> (column % 2 * 4)) & 15
            }
        }
    }

    pub fn scale(&self, row: usize, group: usize) -> f32 {
        self.scales.float(if let Format::Fp8 { rows } = self.format { row / rows } else { row }, group)
    }

    pub fn zero(&self, row: usize, group: usize) -> f32 {
        let offset = if let Format::Gptq { zero_offset } = self.format { zero_offset.into() } else { 0 };
        self.zeros.map_or(self.scheme.usual_zero(), |zeros| {
            ((self.of_row(&zeros, row, group) + offset) & 15) as f32
        })
    }

    pub fn float(&self, row: usize, column: usize) -> f32 {
        let group = self.group(column);
        (self.scheme.code.value(self.number(row, column), 0) - self.zero(row, group)) * self.scale(row, group)
    }

    /// Fills `out` with the words of a row as a model holds them, from number `first` on.
    pub fn words(&self, row: usize, first: usize, out: &mut [u8]) {
        let (code, count) = (self.scheme.code, self.scheme.code.per_word());
        if code == Code::E4M3 {
            let live = self.columns.saturating_sub(first * count).min(out.len());
            out[live..].fill(0);
            return self.numbers.copy(row, (first * count).min(self.columns), &mut out[..live]);
        }
        for (out, word) in out.chunks_exact_mut(size_of::<u32>()).zip(first..) {
            let places = word * count..self.columns.min((word + 1) * count);
            let word = places
                .fold(0, |word, place| word | self.number(row, self.column(place)) << code.shift(place));
            out.copy_from_slice(&word.to_le_bytes());
        }
    }
}

/// The scale with which a row's greatest number becomes that of FP8.
pub(super) fn fp8_scale(table: &Table, row: usize, columns: usize) -> f32 {
    // A NaN stays one, and shows in the results.
    let most = (0..columns)
        .map(|column| table.float(row, column).abs())
        .fold(0.0, |most, own| if own > most || own.is_nan() { own } else { most });
    // With no more bits than `bf16` has, the scale is the same in every type.
    if most == 0.0 { 1.0 } else { half::bf16::from_f32(most / MOST_FP8).to_f32() }
}

/// The nearest FP8, with ties to even.
pub(super) fn to_fp8(value: f32) -> u8 {
    let (size, sign) = (value.abs().min(MOST_FP8), (value.to_bits() >> 24) as u8 & 128);
    // Below 2^-6 the numbers are 2^-9 apart.
    if size < 2f32.powi(-6) {
        return sign | (size * 512.0).round_ties_even() as u8;
    }
    let bits = size.to_bits() - ((127 - 7) << 23);
    sign | ((bits + 0x7_ffff + (bits >> 20 & 1)) >> 20) as u8
}

#[cfg(test)]
mod tests {
    use super::{Code, to_fp8};

    #[test]
    fn each_fp8_rounds_to_itself_and_a_tie_to_the_even_one() {
        let value = |bits: u8| Code::E4M3.value(bits.into(), 0);
        for bits in 0..126 {
            assert_eq!([to_fp8(value(bits)), to_fp8(-value(bits))], [bits, bits | 128]);
            assert_eq!(to_fp8(value(bits).midpoint(value(bits + 1))), bits.next_multiple_of(2));
        }
        assert_eq!(to_fp8(1e9), 126);
    }
}

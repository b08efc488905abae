//! The inputs of a case, and what each output must be, worked out one element at a time.

use half::{bf16, f16};
use shardstep_collectives::{Collective, Element, Piece, Reduce};

use super::cases::Case;

/// What an output holds beforehand.
const UNTOUCHED: f64 = 99.0;

/// One run of a case, as one member sees it. Each round has other inputs.
pub struct Trial<'a> {
    pub case: &'a Case,
    pub ranks: &'a [usize],
    pub member: usize,
    pub round: usize,
}

impl Trial<'_> {
    pub fn input(&self) -> Vec<u8> {
        (0..self.case.length)
            .flat_map(|index| encode(self.case.element, self.value(self.member, index)))
            .collect()
    }

    pub fn blank_output(&self) -> Vec<u8> {
        encode(self.case.element, UNTOUCHED).repeat(self.case.length)
    }

    pub fn check(&self, output: &[u8]) {
        let Trial { case: Case { element, parts, .. }, ranks, member, round } = self;
        for (index, expected) in self.expected().into_iter().enumerate() {
            let found = decode(*element, &output[index * element.bytes()..]);
            assert!(
                found == expected || found.is_nan() && expected.is_nan(),
                "element {index} is {found}, not {expected}, in round {round} of {:?} of {element:?} among {ranks:?}",
                parts[*member]
            );
        }
    }

    /// An element of a member's input. Unless the case is rough, every type holds the sums of these exactly.
    fn value(&self, member: usize, index: usize) -> f64 {
        let seed = (self.round << 40 | self.ranks[member] << 32 | index) as u64;
        let hash = (seed ^ seed >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let small = (hash % 13) as f64;
        match self.case.element {
            Element::U8 => small,
            Element::I32 | Element::I64 => small - 6.0,
            _ if !self.case.rough => small - 6.0,
            _ if hash.is_multiple_of(101) => f64::NAN,
            element => round(element, (hash % 1009) as f64 / 7.0 * (small - 6.0)),
        }
    }

    fn combined(&self, op: Reduce, index: usize) -> f64 {
        let element = self.case.element;
        let combine = |a: f64, b: f64| match op {
            _ if a.is_nan() || b.is_nan() => f64::NAN,
            Reduce::Sum if element == Element::F64 => a + b,
            Reduce::Sum => (a as f32 + b as f32).into(),
            Reduce::Max => a.max(b),
            Reduce::Min => a.min(b),
        };
        round(element, (0..self.ranks.len()).map(|member| self.value(member, index)).reduce(combine).unwrap())
    }

    fn expected(&self) -> Vec<f64> {
        let mut output = vec![UNTOUCHED; self.case.length];
        let mut fill = |Piece { offset, count }, value: &dyn Fn(usize) -> f64| {
            (0..count).for_each(|index| output[offset + index] = value(index));
        };
        let start = |count| Piece { offset: 0, count };
        match self.case.parts[self.member].clone() {
            None | Some(Collective::Send { .. }) => {}
            Some(Collective::AllReduce { op, count }) => fill(start(count), &|i| self.combined(op, i)),
            Some(Collective::ReduceScatter { op, pieces }) => {
                let Piece { offset, count } = pieces[self.member];
                fill(start(count), &|i| self.combined(op, offset + i));
            }
            Some(Collective::Broadcast { root: from, count } | Collective::Receive { from, count }) => {
                fill(start(count), &|i| self.value(from, i));
            }
            Some(Collective::AllGather { pieces }) => {
                pieces
                    .into_iter()
                    .enumerate()
                    .for_each(|(from, piece)| fill(piece, &|i| self.value(from, i)));
            }
            Some(Collective::AllToAll { receive, .. }) => {
                for (from, piece) in receive.into_iter().enumerate() {
                    let Some(Collective::AllToAll { send, .. }) = &self.case.parts[from] else {
                        unreachable!()
                    };
                    fill(piece, &|i| self.value(from, send[self.member].offset + i));
                }
            }
        }
        output
    }
}

fn round(element: Element, value: f64) -> f64 {
    decode(element, &encode(element, value))
}

fn encode(element: Element, value: f64) -> Vec<u8> {
    match element {
        Element::U8 => vec![value as u8],
        Element::I32 => (value as i32).to_le_bytes().into(),
        Element::I64 => (value as i64).to_le_bytes().into(),
        Element::F16 => f16::from_f32(value as f32).to_le_bytes().into(),
        Element::BF16 => bf16::from_f32(value as f32).to_le_bytes().into(),
        Element::F32 => (value as f32).to_le_bytes().into(),
        Element::F64 => value.to_le_bytes().into(),
    }
}

/// The first element of `bytes`.
fn decode(element: Element, bytes: &[u8]) -> f64 {
    match element {
        Element::U8 => bytes[0].into(),
        Element::I32 => i32::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Element::I64 => i64::from_le_bytes(*bytes.first_chunk().unwrap()) as f64,
        Element::F16 => f16::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Element::BF16 => bf16::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Element::F32 => f32::from_le_bytes(*bytes.first_chunk().unwrap()).into(),
        Element::F64 => f64::from_le_bytes(*bytes.first_chunk().unwrap()),
    }
}

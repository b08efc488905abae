//! Numbers of a few bits, several of which share a 32-bit word.

/// How the words of quantised weights hold their numbers. [`Tensor::unpack`](crate::Tensor::unpack) widens them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Code {
    /// The whole numbers from 0 to 15.
    U4,
    /// A float of a sign, two bits of exponent and one of mantissa, which reaches 6. MXFP4 has these.
    E2M1,
    /// A float of a sign, four bits of exponent and three of mantissa. The two patterns that FP8 keeps for NaN are ±480.
    E4M3,
}

impl Code {
    /// How many numbers a word holds.
    pub fn per_word(self) -> usize {
        if self == Code::E4M3 { 4 } else { 8 }
    }

    /// The lowest bit of the number at `position` of a word. Bytes lie in their order. Of 4-bit numbers, the even ones fill the
    /// lower half of the word and the odd ones the upper, so that one mask takes out two neighbours.
    pub fn shift(self, position: usize) -> usize {
        if self == Code::E4M3 { position % 4 * 8 } else { position % 8 / 2 * 4 + position % 2 * 16 }
    }

    /// The number at `position` of `word`.
    pub fn value(self, word: u32, position: usize) -> f32 {
        let bits = word >> self.shift(position);
        // The bits go to the top of an `f32`'s mantissa, and a power of two makes up for the other bias.
        let (sign, magnitude, bias) = match self {
            Code::U4 => return (bits & 15) as f32,
            Code::E2M1 => ((bits & 8) << 28, (bits & 7) << 22, 1),
            Code::E4M3 => ((bits & 128) << 24, (bits & 127) << 20, 7),
        };
        f32::from_bits(sign | magnitude) * f32::from_bits((254 - bias) << 23)
    }
}

#[cfg(test)]
mod tests {
    use super::Code;

    #[test]
    fn floats_have_the_values_of_the_microscaling_specification() {
        let halves = Vec::from_iter((0..16).map(|bits| Code::E2M1.value(bits << 20, 3)));
        assert_eq!(halves[..8], [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]);
        assert_eq!(halves[15], -6.0);
        let bytes = [0x01, 0x08, 0x38, 0xfe].map(|bits| Code::E4M3.value(bits << 8, 1));
        assert_eq!(bytes, [2f32.powi(-9), 2f32.powi(-6), 1.0, -448.0]);
    }
}

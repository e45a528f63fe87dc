//! What an instruction keeps when the code around it changes, so that an old profile can find its blocks.

#[derive(Clone, Copy, Debug)]
pub struct Fingerprint {
    /// As LLVM spells it, because BOLT's block hashes are made of that. A rare instruction may have none.
    pub mnemonic: &'static str,
    /// The operation and its operands, without whatever may be part of an address.
    pub bits: u64,
}

/// Groups of fixed-width encodings. The first that fits counts.
pub(super) type Forms = [(u32, u32, u32, u32, &'static [&'static str])];

impl Fingerprint {
    pub(super) fn look_up(forms: &Forms, word: u32) -> Fingerprint {
        let Some(&(.., mut selector, stable, names)) =
            forms.iter().find(|(mask, value, ..)| word & mask == *value)
        else {
            return Fingerprint { mnemonic: "", bits: word.into() };
        };
        let mut index = 0;
        while let Some(bit) = selector.checked_ilog2() {
            index = index << 1 | (word >> bit & 1) as usize;
            selector ^= 1 << bit;
        }
        Fingerprint { mnemonic: names.get(index).unwrap_or(&""), bits: (word & stable).into() }
    }
}

//! Lines of blank-separated fields, as in `.fdata` and pre-aggregated profiles.

use memchr::{memchr, memchr_iter, memchr3};

use crate::profile::fault::Fault;

/// Calls `parse` on each line of `text[range]` that is not blank, and numbers the line that it rejects.
pub fn for_each_line<'a>(
    text: &'a [u8],
    range: std::ops::Range<usize>,
    mut parse: impl FnMut(&mut Fields<'a>) -> Result<(), String>,
) -> Result<(), Fault> {
    let mut start = range.start;
    while start < range.end {
        let end = line_end(text, start);
        let mut fields = Fields::new(&text[start..end]);
        if !fields.is_empty() {
            parse(&mut fields).and_then(|()| fields.finish()).map_err(|cause| Fault {
                line: Some(memchr_iter(b'\n', &text[..start]).count() + 1),
                cause,
            })?;
        }
        start = end;
    }
    Ok(())
}

/// The position after the end of the line that holds `position`.
pub fn line_end(text: &[u8], position: usize) -> usize {
    memchr(b'\n', &text[position..]).map_or(text.len(), |length| position + length + 1)
}

/// What is left of a line.
pub struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    pub fn new(line: &'a [u8]) -> Self {
        Fields(line.trim_ascii())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The next field, in which a backslash protects the byte after it.
    pub fn word(&mut self, what: &str) -> Result<&'a [u8], String> {
        if self.is_empty() {
            return Err(format!("the line ends where {what} should be"));
        }
        let mut end = 0;
        loop {
            end = memchr3(b' ', b'\t', b'\\', &self.0[end..]).map_or(self.0.len(), |length| end + length);
            if self.0.get(end) != Some(&b'\\') {
                break;
            }
            end = self.0.len().min(end + 2);
        }
        let (word, rest) = self.0.split_at(end);
        self.0 = rest.trim_ascii_start();
        Ok(word)
    }

    /// A decimal number, which saturates.
    pub fn count(&mut self, what: &str) -> Result<u64, String> {
        let word = self.word(what)?;
        let digit = |sum: u64, byte: &u8| {
            byte.is_ascii_digit().then(|| sum.saturating_mul(10).saturating_add(u64::from(byte - b'0')))
        };
        word.iter().try_fold(0, digit).ok_or_else(|| expected(what, word))
    }

    pub fn hex<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T, String> {
        let word = self.word(what)?;
        hex(word).and_then(|value| value.try_into().ok()).ok_or_else(|| expected(what, word))
    }

    pub fn skip_rest(&mut self) {
        self.0 = &[];
    }

    fn finish(&self) -> Result<(), String> {
        if self.is_empty() { Ok(()) } else { Err(expected("the end of the line", self.0)) }
    }
}

pub fn hex(word: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(word).ok()?, 16).ok()
}

pub fn expected(what: &str, found: &[u8]) -> String {
    format!("expected {what}, found `{}`", found[..found.len().min(40)].escape_ascii())
}

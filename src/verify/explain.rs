//! The message that describes a mismatch.

use std::fmt::Write;

use super::both::Both;
use super::mismatch::Mismatch;
use super::rewrite::Rewrite;

pub fn explain(mismatch: Mismatch, rewrite: &Rewrite) -> String {
    let (decoder, Both { old, new }) = ((rewrite.new_decoder)(), rewrite.images);
    let place = |address| {
        let section = old.section_at(address);
        let function = rewrite.tiles.function_before(address);
        let function = function
            .filter(|symbol| section.is_some_and(|section| section.range.contains(&symbol.range.start)));
        let name = function.map(|symbol| symbol.name).filter(|name| !name.is_empty());
        name.or(section.map(|section| section.name)).unwrap_or(b"the file").escape_ascii()
    };
    let show = |message: &mut String, at: Both<u64>| {
        for (label, image, address) in [("before", old, at.old), ("after", new, at.new)] {
            let word = image.unsigned(address, 8).filter(|_| !old.is_code(at.old));
            let contents =
                word.map_or_else(|| decoder.describe(image, address), |word| format!("{word:#018x}"));
            _ = write!(message, "\n  {label:6} {address:#x}: {contents}");
        }
    };
    let mut message = format!("verification failed in {}: {}", place(mismatch.at.old), mismatch.cause);
    show(&mut message, mismatch.at);
    if let Some(from) = mismatch.from {
        _ = write!(message, "\nreached from {}", place(from.old));
        show(&mut message, from);
    }
    message
}

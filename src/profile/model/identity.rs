//! Tells a program from its neighbours in a build.
//!
//! Programs that link the same libraries share most of their functions: two small Rust programs differ in little
//! but `main`. So `main` and what it calls decide whether a profile is about this program.

use memchr::memmem;

use super::names::{stem, symbol_name};

/// `main`, or a Rust crate's.
pub fn is_main(name: &[u8]) -> bool {
    symbol_name(name) == b"main" || is_rust_main(name)
}

fn is_rust_main(name: &[u8]) -> bool {
    memmem::find(name, b"4main").is_some()
        && stem(name).strip_suffix(b"::main").is_some_and(|package| !package.contains(&b':'))
}

/// Those of some named functions with which a program's own code starts. In Rust, the C `main` is not one of them.
pub fn mains<'n, T>(functions: impl Iterator<Item = (&'n [u8], T)>) -> Vec<(&'n [u8], T)> {
    let (rust, others): (Vec<_>, Vec<_>) =
        functions.filter(|(name, _)| is_main(name)).partition(|(name, _)| is_rust_main(name));
    if rust.is_empty() { others } else { rust }
}

/// Whether a `main` is a later version of one with these callees, given which of them it still calls.
pub fn keeps_most<T>(old_callees: &[T], is_kept: impl Fn(&T) -> bool) -> bool {
    old_callees.is_empty()
        || 2 * old_callees.iter().filter(|callee| is_kept(callee)).count() > old_callees.len()
}

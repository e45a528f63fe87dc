//! Names the hot functions before the link, so that the linker can put them side by side. Their old bytes are
//! then one stretch, which the layout takes back. It serves hosts that leave no room; hotlink's own do without it.

use super::names::symbol_name;
use super::{counts, load};
use crate::Options;

/// With fewer hot functions, there are too few bytes to win.
const LEAST_FUNCTIONS: usize = 1000;

/// The text of a symbol ordering file. It is empty if the link should keep its own order.
pub fn symbol_order(options: &Options) -> Vec<u8> {
    // A program is found in a folder by its code, which the order changes.
    let is_ambiguous =
        || options.profile.iter().any(|path| path.is_dir() && !counts::holds_one_program(path));
    // The rewrite reads the profile again, which a pipe does not allow.
    let is_passing = || options.profile.iter().any(|path| !path.is_file() && !path.is_dir());
    if options.use_old_text == Some(false) || options.hugify || is_passing() || is_ambiguous() {
        return Vec::new();
    }
    // The rewrite reports what is wrong with a profile.
    let profile = load(options, None).map(|loaded| loaded.profile).unwrap_or_default();
    let hot = profile.functions.iter().zip(profile.weights()).filter(|&(_, weight)| weight > 0);
    let mut names: Vec<&[u8]> = hot.map(|(function, _)| symbol_name(&function.name)).collect();
    names.retain(|name| is_safe_to_list(name) && !options.skip.iter().any(|pattern| pattern.is_match(name)));
    names.sort_unstable();
    names.dedup();
    if names.len() < LEAST_FUNCTIONS && options.use_old_text.is_none() {
        return Vec::new();
    }
    names.iter().flat_map(|name| [name, &b"\n"[..]]).collect::<Vec<_>>().concat()
}

/// A linker orders every symbol of a name, and the order of data can matter. So only reserved names are listed,
/// such as mangled ones, which a program's variables do not share. A cold part is better left where it is.
fn is_safe_to_list(name: &[u8]) -> bool {
    matches!(name, [b'_', b'A'..=b'Z' | b'_', ..])
        && name.iter().all(u8::is_ascii_graphic)
        && memchr::memmem::find(name, b".cold").is_none()
}

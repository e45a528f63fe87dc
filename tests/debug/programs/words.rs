//! rustc puts several units into one object when it inlines across them.

use std::collections::BTreeMap;

fn main() {
    let mut counts = BTreeMap::new();
    for word in "the units of the one object share the tables".split(' ') {
        *counts.entry(word.to_uppercase()).or_insert(0) += std::env::args().count();
    }
    println!("{counts:?}");
}
